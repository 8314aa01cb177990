# Lets into a server only SSH, the web, the ICMP that it needs, and replies to its own connections.
# It needs `interfaces.outside` in the inventory. Try it with --dry-run first.
# agentsvc keeps its own connection open; yours is kept by the SSH rule, so check the port.
name: server-default-deny
targets: servers      # a group in the inventory
priority: 10          # below blocks (100), so that a blocked address cannot reach the open ports
direction: inbound
services:
  ssh: tcp/22
  web: [tcp/80, tcp/443, udp/443]
  icmp-needed: [icmp/3, icmp/8, icmp/11-12, icmpv6/1-4, icmpv6/128]   # errors and ping
rules:
  - action: permit
    state: [established, related]
  - action: permit
    service: [ssh, web, icmp-needed]
  - action: deny
    source: any
