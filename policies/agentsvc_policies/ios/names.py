"""The names that IOS prints for numbers. We send numbers, and read names by protocol."""


def _table(text: str) -> dict[str, int]:
    return {name: int(number) for name, number in (pair.split("=") for pair in text.split())}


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
# Only the names of whole types. One that also fixes a code, such as port-unreachable, is kept as a word.
ICMP_TYPES = {
    4: _table(
        "echo-reply=0 unreachable=3 source-quench=4 redirect=5 alternate-address=6 echo=8"
        " router-advertisement=9 router-solicitation=10 time-exceeded=11 parameter-problem=12"
        " timestamp-request=13 timestamp-reply=14 information-request=15 information-reply=16 mask-request=17"
        " mask-reply=18 traceroute=30 conversion-error=31 mobile-redirect=32 photuris=40"
    ),
    6: _table(
        "unreachable=1 destination-unreachable=1 packet-too-big=2 time-exceeded=3 parameter-problem=4"
        " echo-request=128 echo-reply=129 mld-query=130 mld-report=131 mld-reduction=132"
        " router-solicitation=133 router-advertisement=134 nd-ns=135 nd-na=136 redirect=137"
        " router-renumbering=138"
    ),
}
