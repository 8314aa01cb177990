protected: [192.0.2.53, 10.0.9.0/24]   # never blocked: here a resolver and the operators' network
devices:
  web-1:
    platform: linux_nftables
    transport: ssh
    host: 198.51.100.2
    username: agent
    ssh_key: keys/web-1                # relative to this file
    known_hosts: known_hosts           # filled by `agentsvc device trust web-1`
    sudo: true
    groups: [servers]
    interfaces: {outside: [eth0]}
  edge-1:
    platform: cisco_ios
    transport: ssh
    host: 198.51.100.3
    username: agent
    password: ${EDGE_PASSWORD}
    enable_password: ${EDGE_ENABLE}
    known_hosts: known_hosts
    groups: [edge]
    interfaces: {outside: [GigabitEthernet0/0], inside: [GigabitEthernet0/1]}
    adopt: true                        # keep the lists that are already bound, below all policies
  gateway-1:
    platform: linux_iptables
    transport: ssh
    host: 198.51.100.1
    username: root
    password: ${GATEWAY_PASSWORD}      # from the environment
    known_hosts: known_hosts
    groups: [gateways]
    interfaces: {outside: [eth0], inside: [eth1]}
    probes:
      target: 203.0.113.10             # a host behind the device
      latency: {port: 80}
      throughput: {port: 5201, seconds: 1}
