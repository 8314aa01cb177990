name: level-5
description: "Security level 5: whatever is not permitted is denied"
targets: [lab]
direction: both
networks:
  outside: [198.18.1.0-198.18.255.255]
  inside: [198.19.0.0/16]
  proxy: [198.18.1.1, 198.19.1.1, 198.18.2.1, 198.19.2.1]  # the firewall itself
  bad-hosts: [
    198.18.1.66, 198.18.2.66, 198.18.200.10, 198.18.200.12, 198.18.200.14, 198.18.200.16,
    198.18.200.18, 198.18.200.20, 198.18.200.22, 198.18.200.24, 198.18.200.26, 198.18.200.28,
    198.18.200.30, 198.18.200.32, 198.18.200.34, 198.18.200.36, 198.18.200.38, 198.18.200.40,
    198.18.200.42, 198.18.200.44]
rules:
  - {action: deny, source: bad-hosts}
  - {action: deny, source: outside, destination: inside, service: tcp/23, comment: Telnet}
  - {action: deny, source: outside, destination: inside, service: tcp/79, comment: finger}
  - {action: deny, source: outside, destination: inside, service: [tcp/111, udp/111], comment: RPC}
  - {action: deny, source: outside, destination: inside, service: tcp/512-514, comment: rsh}
  - {action: deny, source: outside, destination: inside, service: [tcp/2049, udp/2049], comment: NFS}
  - {action: deny, source: outside, destination: inside, service: tcp/6000-6063, comment: X11}
  - {action: permit, established: true}
  - {action: permit, source: [inside, proxy]}
  - {action: permit, destination: inside, service: [tcp/21, tcp/22, tcp/25, tcp/80, tcp/443]}
  - {action: deny, source: any}
