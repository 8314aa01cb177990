"""What the nftables and iptables compilers share: the layout of rules and sets, and plans."""
