"""The names that IOS accepts, and prints, in place of numbers."""

from collections.abc import Hashable
from typing import Generic, TypeVar

T = TypeVar("T", bound=Hashable)
TCP, UDP = 6, 17
ICMP = {4: 1, 6: 58}


class Names(Generic[T]):
    def __init__(self, values: dict[str, T]) -> None:
        self.values = values
        self.names = {value: name for name, value in values.items()}


def _numbers(text: str) -> Names[int]:
    return Names({name: int(number) for name, number in (pair.split("=") for pair in text.split())})


def _messages(text: str) -> Names[tuple[int, ...]]:
    pairs = (pair.split("=") for pair in text.split())
    return Names({name: tuple(map(int, numbers.split("/"))) for name, numbers in pairs})


_BOTH = "echo=7 discard=9 time=37 tacacs=49 domain=53 sunrpc=111 pim-auto-rp=496 talk=517"
_TCP = f"""{_BOTH} daytime=13 chargen=19 ftp-data=20 ftp=21 telnet=23 smtp=25 whois=43 gopher=70 finger=79
    www=80 hostname=101 pop2=109 pop3=110 ident=113 nntp=119 bgp=179 irc=194 exec=512 login=513 cmd=514
    lpd=515 uucp=540 klogin=543 kshell=544"""
_UDP = f"""{_BOTH} nameserver=42 bootps=67 bootpc=68 tftp=69 ntp=123 netbios-ns=137 netbios-dgm=138
    netbios-ss=139 snmp=161 snmptrap=162 xdmcp=177 dnsix=195 mobile-ip=434 isakmp=500 biff=512 who=513
    syslog=514 rip=520 non500-isakmp=4500"""

# By protocol, and by whether the router is IOS-XE.
PORTS = {
    (TCP, False): _numbers(_TCP),
    (UDP, False): _numbers(_UDP),
    (TCP, True): _numbers(f"{_TCP} msrpc=135 onep-plain=15001 onep-tls=15002"),
    (UDP, True): _numbers(f"{_UDP} ripv6=521"),
}

# By IP version. Protocol 0 stands for every protocol.
PROTOCOLS = {
    4: _numbers(
        "ip=0 icmp=1 igmp=2 ipinip=4 tcp=6 udp=17 gre=47 esp=50 ahp=51 eigrp=88 ospf=89 nos=94 pim=103"
        " pcp=108"
    ),
    6: _numbers("ipv6=0 tcp=6 udp=17 esp=50 ahp=51 icmp=58 pcp=108 sctp=132"),
}

# By IP version: a type, or a type and a code.
MESSAGES = {
    4: _messages(
        """echo-reply=0 unreachable=3 net-unreachable=3/0 host-unreachable=3/1 protocol-unreachable=3/2
        port-unreachable=3/3 packet-too-big=3/4 source-route-failed=3/5 network-unknown=3/6 host-unknown=3/7
        host-isolated=3/8 dod-net-prohibited=3/9 dod-host-prohibited=3/10 net-tos-unreachable=3/11
        host-tos-unreachable=3/12 administratively-prohibited=3/13 host-precedence-unreachable=3/14
        precedence-unreachable=3/15 source-quench=4 redirect=5 net-redirect=5/0 host-redirect=5/1
        net-tos-redirect=5/2 host-tos-redirect=5/3 alternate-address=6 echo=8 router-advertisement=9
        router-solicitation=10 time-exceeded=11 ttl-exceeded=11/0 reassembly-timeout=11/1
        parameter-problem=12 general-parameter-problem=12/0 option-missing=12/1 no-room-for-option=12/2
        timestamp-request=13 timestamp-reply=14 information-request=15 information-reply=16 mask-request=17
        mask-reply=18 traceroute=30 conversion-error=31 mobile-redirect=32"""
    ),
    6: _messages(
        """unreachable=1 no-route=1/0 no-admin=1/1 beyond-scope=1/2 destination-unreachable=1/3
        port-unreachable=1/4 packet-too-big=2 time-exceeded=3 hop-limit=3/0 reassembly-timeout=3/1
        parameter-problem=4 header=4/0 next-header=4/1 parameter-option=4/2 echo-request=128 echo-reply=129
        mld-query=130 mld-report=131 mld-reduction=132 router-solicitation=133 router-advertisement=134
        nd-ns=135 nd-na=136 redirect=137 router-renumbering=138"""
    ),
}
