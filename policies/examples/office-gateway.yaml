# What an office may send out through its gateway. The rest is refused at once, not left to time out.
name: office-gateway
targets: gateways
priority: 10
direction: outbound
networks:
  mail-relay: 192.0.2.25
rules:
  - action: permit
    state: [established, related]
  - action: permit
    source: mail-relay
    service: tcp/25
  - action: reject
    service: [tcp/25, tcp/135-139, tcp/445, udp/135-139]
    log: true
    comment: only the relay sends mail, and file sharing stays inside
