# A block: it is matched before other policies of its priority, and lifts itself after the ttl.
name: ssh-scanners
ttl: 15m
rules:
  - action: deny
    source: [198.51.100.7, 192.0.2.0/25, 192.0.2.200-192.0.2.210, "2001:db8::/48"]
    source_except: 192.0.2.9
    service: tcp/22
