name: level-2
description: "Security level 2: risky services are denied from outside"
targets: [lab]
networks:
  outside: [198.18.1.0-198.18.255.255]
  inside: [198.19.0.0/16]
rules:
  - {action: deny, source: outside, destination: inside, service: tcp/23, comment: Telnet}
  - {action: deny, source: outside, destination: inside, service: tcp/79, comment: finger}
  - {action: deny, source: outside, destination: inside, service: [tcp/111, udp/111], comment: RPC}
  - {action: deny, source: outside, destination: inside, service: tcp/512-514, comment: rsh}
  - {action: deny, source: outside, destination: inside, service: [tcp/2049, udp/2049], comment: NFS}
  - {action: deny, source: outside, destination: inside, service: tcp/6000-6063, comment: X11}
