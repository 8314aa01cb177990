# Each of these sources may send 10 Mbit/s. What stays within that goes on down the list.
name: greedy-crawlers
targets: gateways   # IOS has no `limit`
ttl: 4h
rules:
  - action: limit
    source: 198.51.100.0/24
    rate: 10Mbps
