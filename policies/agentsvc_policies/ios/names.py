"""The names that IOS prints for numbers. We send numbers, and read names by protocol."""


def _texts(text: str) -> dict[str, str]:
    return dict(pair.split("=") for pair in text.split())


def _table(text: str) -> dict[str, int]:
    return {name: int(number) for name, number in _texts(text).items()}


PROTOCOLS = _table(
    "icmp=1 igmp=2 ipinip=4 tcp=6 igrp=9 udp=17 gre=47 esp=50 ahp=51 eigrp=88 ospf=89 nos=94 pim=103 pcp=108"
    " sctp=132 hbh=0"
)
_SHARED_PORTS = "echo=7 discard=9 time=37 tacacs=49 domain=53 sunrpc=111 pim-auto-rp=496 talk=517"
PORTS = {
    "tcp": _table(
        f"{_SHARED_PORTS} daytime=13 chargen=19 ftp-data=20 ftp=21 ssh=22 telnet=23 smtp=25 whois=43"
        " gopher=70 finger=79 www=80 http=80 hostname=101 pop2=109 pop3=110 ident=113 nntp=119 msrpc=135"
        " bgp=179 irc=194 https=443 exec=512 login=513 cmd=514 syslog=514 lpd=515 uucp=540 klogin=543"
        " kshell=544 drip=3949 onep-plain=15001 onep-tls=15002"
    ),
    "udp": _table(
        f"{_SHARED_PORTS} nameserver=42 bootps=67 bootpc=68 tftp=69 ntp=123 netbios-ns=137 netbios-dgm=138"
        " netbios-ss=139 snmp=161 snmptrap=162 xdmcp=177 dnsix=195 mobile-ip=434 isakmp=500 biff=512 who=513"
        " syslog=514 rip=520 ripv6=521 non500-isakmp=4500"
    ),
}
ICMP_TYPES = {  # a type, or a type and a code
    4: _texts(
        "echo-reply=0 unreachable=3 source-quench=4 redirect=5 alternate-address=6 echo=8"
        " router-advertisement=9 router-solicitation=10 time-exceeded=11 parameter-problem=12"
        " timestamp-request=13 timestamp-reply=14 information-request=15 information-reply=16 mask-request=17"
        " mask-reply=18 traceroute=30 conversion-error=31 mobile-redirect=32 photuris=40"
        " net-unreachable=3/0 host-unreachable=3/1 protocol-unreachable=3/2 port-unreachable=3/3"
        " packet-too-big=3/4 source-route-failed=3/5 network-unknown=3/6 host-unknown=3/7 host-isolated=3/8"
        " dod-net-prohibited=3/9 dod-host-prohibited=3/10 net-tos-unreachable=3/11 host-tos-unreachable=3/12"
        " administratively-prohibited=3/13 host-precedence-unreachable=3/14 precedence-unreachable=3/15"
        " net-redirect=5/0 host-redirect=5/1 net-tos-redirect=5/2 host-tos-redirect=5/3 ttl-exceeded=11/0"
        " reassembly-timeout=11/1 general-parameter-problem=12/0 option-missing=12/1 no-room-for-option=12/2"
    ),
    6: _texts(
        "unreachable=1 packet-too-big=2 time-exceeded=3 parameter-problem=4"
        " echo-request=128 echo-reply=129 mld-query=130 mld-report=131 mld-reduction=132"
        " router-solicitation=133 router-advertisement=134 nd-ns=135 nd-na=136 redirect=137"
        " router-renumbering=138 no-route=1/0 no-admin=1/1 beyond-scope=1/2 destination-unreachable=1/3"
        " port-unreachable=1/4 source-policy=1/5 reject-route=1/6 hop-limit=3/0 reassembly-timeout=3/1"
        " header=4/0 next-header=4/1 parameter-option=4/2 renum-command=138/0 renum-result=138/1"
        " renum-seq-number=138/255"
    ),
}
