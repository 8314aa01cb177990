"""What only Linux does, with real connections."""

import socket
from contextlib import ExitStack, closing, suppress

import pytest

from tests.wire import Packet

A, SERVER = "192.0.2.7", "203.0.113.10"
FAMILIES = pytest.mark.parametrize("family", [4, 6])


def new_socket(site, node, family=4, kind=socket.SOCK_STREAM):
    with site.lab.entered(node):
        made = socket.socket(socket.AF_INET if family == 4 else socket.AF_INET6, kind)
    made.settimeout(0.3)
    return made


def connect(site, node, address, port=80):
    with closing(new_socket(site, node, 6 if ":" in address else 4)) as client:
        try:
            client.connect((address, port))
        except TimeoutError:
            return "dropped"
        except ConnectionRefusedError:
            return "refused"
        return "open"


@FAMILIES
@pytest.mark.parametrize("placement", ["ingress", "egress"])
def test_a_deny_holds_for_forwarded_delivered_and_local_packets(linux, family, placement):
    client, server = (linux.device.address(side, family) for side in ("outside", "inside"))
    own = linux.device.address("outside", family, host=1)

    def attempts():
        return [
            connect(linux, "outside", server),
            connect(linux, "outside", own, 22),
            connect(linux, linux.name, server),
        ]

    linux.start(placement=placement)
    linux.enforce({"action": "deny", "source": client}, {"action": "deny", "destination": server})
    assert attempts() == ["dropped"] * 3
    linux.withdraw()
    assert attempts() == ["open"] * 3


@FAMILIES
@pytest.mark.parametrize("log", [False, True])
def test_reject_answers_and_cannot_be_overridden(linux, family, log):
    server = linux.device.address("inside", family)
    linux.enforce({"action": "reject", "destination": server, "service": ["tcp/80", "udp/9"], "log": log})
    assert [connect(linux, node, server) for node in ("outside", linux.name)] == ["refused"] * 2
    with closing(new_socket(linux, "outside", family, socket.SOCK_DGRAM)) as client:
        client.connect((server, 9))
        client.send(b"x")
        with pytest.raises(OSError, match=r"No route to host|Permission denied"):
            client.recv(1)
    tool = "iptables" if family == 4 else "ip6tables"
    linux.run(f"{tool} -I FORWARD -j ACCEPT; {tool} -t mangle -A FORWARD -j MARK --set-mark 1")
    assert connect(linux, "outside", server) != "open"


def test_names_break_a_tie_between_deny_and_reject(linux):
    client, server = linux.device.address("outside"), linux.device.address("inside")
    for name, action, source in (("a", "deny", A), ("c", "deny", client), ("b", "reject", client)):
        linux.enforce({"action": action, "source": source}, name=name)
    assert connect(linux, "outside", server) == "refused"
    linux.enforce({"action": "deny", "source": client}, name="a")
    assert connect(linux, "outside", server) == "dropped"


def test_a_permit_leaves_the_hosts_own_rules_in_force(linux):
    linux.run(
        "iptables -A FORWARD -p tcp --dport 1 -j DROP;"
        " iptables -t mangle -A PREROUTING -p tcp --dport 2 -j DROP"
    )
    linux.enforce({"action": "permit", "source": A, "log": True}, {"action": "permit", "source": "any"})
    sources = (A, "192.0.2.8")
    assert (
        linux.wire.passes(*(Packet(s, SERVER, port=p) for s in sources for p in (1, 2, 3)))
        == [False, False, True] * 2
    )
    linux.withdraw()
    assert "--dport 2" in linux.run("iptables-save")


def test_ingress_sees_a_published_port_before_nat(linux):
    own, server = linux.device.address("outside", host=1), linux.device.address("inside")
    linux.run(f"iptables -t nat -A PREROUTING -p tcp --dport 8080 -j DNAT --to {server}:80")
    assert connect(linux, "outside", own, 8080) == "open"
    linux.enforce({"action": "deny", "destination": own, "service": "tcp/8080"})
    assert connect(linux, "outside", own, 8080) == "dropped"


@FAMILIES
def test_a_stateful_default_deny_keeps_replies_neighbours_and_loopback(linux, family):
    outside, inside = (linux.device.address(side, family) for side in ("outside", "inside"))
    replies = {"action": "permit", "state": ["established", "related"]}
    linux.enforce(replies, {"action": "deny", "source": "any"}, direction="inbound")
    linux.enforce({"action": "deny", "source": ["127.0.0.1", "::1"]}, name="loopback", protect=False)
    linux.run("ip neighbour flush all", "outside")
    assert connect(linux, "inside", outside, 22) == "open"
    assert connect(linux, "outside", inside) == "dropped"
    assert connect(linux, linux.name, "127.0.0.1" if family == 4 else "::1", 22) == "open"


def test_exemptions_are_no_way_through_the_device(linux):
    linux.enforce({"action": "deny", "source": "any"}, direction="both")
    assert not any(
        linux.wire.passes(
            Packet(A, SERVER, "udp", 68, 67),
            Packet(A, SERVER, "udp", 67, 68),
            Packet("2001:db8::1", "2001:db8::2", "udp", 546, 547),
            Packet("2001:db8::1", "2001:db8::2", "icmpv6", 135),
        )
    )
    with closing(new_socket(linux, linux.name, kind=socket.SOCK_DGRAM)) as client:
        client.bind(("", 68))
        with closing(new_socket(linux, "outside", kind=socket.SOCK_DGRAM)) as server:
            server.bind(("", 67))
            client.sendto(b"request", (linux.device.address("outside"), 67))
            server.sendto(b"offer", server.recvfrom(100)[1])
            assert client.recv(100) == b"offer"


@FAMILIES
def test_a_port_permit_lets_fragmented_datagrams_through(linux, family):
    linux.enforce(
        {"action": "permit", "service": "udp/5300"}, {"action": "deny", "source": "any"}, direction="inbound"
    )
    with ExitStack() as stack:
        client, server = (
            stack.enter_context(new_socket(linux, n, family, socket.SOCK_DGRAM))
            for n in ("outside", "inside")
        )
        server.bind(("", 5300))
        client.sendto(bytes(4000), (linux.device.address("inside", family), 5300))
        assert len(server.recv(5000)) == 4000


def test_several_outside_interfaces(linux):
    linux.start(interfaces={"outside": ["mgmt", "outside"]})
    linux.enforce({"action": "deny", "service": "tcp/1"}, name="in", direction="inbound")
    linux.enforce({"action": "deny", "service": ["tcp/2", "tcp/80"]}, name="out", direction="outbound")
    for source, target in ((A, SERVER), ("2001:db8::1", "2001:db8::2")):
        packets = [
            Packet(source, target, port=port, enters=side)
            for side in ("outside", "inside")
            for port in (1, 2)
        ]
        assert linux.wire.passes(*packets) == [False, True, True, False]
    assert connect(linux, linux.name, linux.device.address("inside")) == "dropped"


def test_a_limit_holds_each_source_to_its_own_quota_and_follows_a_new_rate(linux):
    flood = [Packet(A, SERVER, "udp")] * 600 + [Packet("192.0.2.8", SERVER, "udp")] * 5
    linux.enforce({"action": "limit", "source": "192.0.2.0/24", "rate": "16kbps"})
    passed = linux.wire.passes(*flood)
    assert 0 < sum(passed[:600]) < 400
    assert all(passed[600:])
    linux.enforce({"action": "limit", "source": "192.0.2.0/24", "rate": "1Gbps"})
    assert all(linux.wire.passes(*flood))


@pytest.mark.parametrize(
    "login",
    [
        {"username": "lab", "password": "lab", "ssh_key": None, "sudo": True},
        {"transport": "local", "host": None, "username": None, "ssh_key": None, "known_hosts": None},
        {"transport": "telnet", "username": "lab", "password": "lab", "ssh_key": None, "sudo": True},
    ],
    ids=["password-and-sudo", "local", "telnet"],
)
def test_other_ways_in(linux, login):
    with linux.lab.entered(linux.name if login.get("transport") == "local" else "service"):
        linux.start(**login)
        hosts = [f"192.0.{n // 100 + 2}.{n % 100 * 2 + 1}" for n in range(5000)]
        linux.enforce({"action": "deny", "source": hosts}, name="many")
        linux.enforce({"action": "deny", "source": "any"}, name="everything", direction="both")
        linux.start(**login).withdraw("everything")
        linux.enforce({"action": "deny", "source": "198.51.100.7"})
        assert linux.wire.passes(Packet(A, SERVER), Packet("198.51.100.7", SERVER)) == [False, False]
        linux.withdraw("many")
        assert linux.wire.passes(Packet(A, SERVER), Packet("198.51.100.7", SERVER)) == [True, False]


def test_a_long_list_is_a_few_rules_and_grows_unasked(linux):
    hosts = [f"240.{n >> 15}.{n >> 7 & 255}.{n % 128 * 2}" for n in range(70_000)]
    linux.enforce({"action": "deny", "source": hosts[:10]}, name="few")
    result = linux.enforce(*({"action": "deny", "source": host} for host in hosts[10:]))
    assert (result["added"], result["removed"]) == (69_990, 0)
    assert len(linux.api.get(f"/devices/{linux.name}/rules")["rules"]) < 10
    packets = (Packet(source, SERVER) for source in (hosts[0], hosts[-1], "240.0.0.1"))
    assert linux.wire.passes(*packets) == [False, False, True]
    one = linux.enforce({"action": "deny", "source": A}, name="one")
    assert one["added"] == 1
    assert one["bytes"]["sent"] + one["bytes"]["received"] < 5000


def test_hundreds_of_entries_are_read_back_beside_a_long_list_at_the_first_try(linux):
    hosts = [f"240.0.{n >> 7}.{n % 128 * 2}" for n in range(30_000)]
    linux.enforce({"action": "deny", "source": hosts[600:]}, name="long")
    assert linux.enforce({"action": "deny", "source": hosts[:600]})["bytes"]["received"] < 100_000


def test_blocks_with_a_service_share_a_set(linux):
    linux.enforce(
        *({"action": "deny", "source": f"192.0.2.{n}", "service": f"tcp/{n}"} for n in range(1, 200))
    )
    assert len(linux.api.get(f"/devices/{linux.name}/rules")["rules"]) < 10
    assert linux.wire.passes(Packet(A, SERVER, port=7), Packet(A, SERVER, port=8)) == [False, True]


def test_rules_report_their_hits(linux):
    linux.enforce({"action": "deny", "service": "tcp/23"}, name="telnet")
    linux.wire.passes(*[Packet(A, SERVER, port=23)] * 3)
    rules = linux.api.get(f"/devices/{linux.name}/rules")["rules"]
    assert sorted(rule["packets"] for rule in rules if rule["policy"] == "telnet") == [0, 3]


async def test_a_batch_that_is_cut_short_never_reaches_its_tool(tmp_path):
    from agentsvc_drivers.errors import Unreachable
    from agentsvc_drivers.shell import Shell

    async def run_cut(length):
        shell = await Shell.open(None)
        write = shell.stream.write

        async def cut(data):
            await write(data[:length])
            await shell.stream.close()

        shell.stream.write = cut
        with suppress(Unreachable):
            await shell.run(f"cat >>{tmp_path}/got", ["add a 10.0.0.0/24"])

    for length in range(len(str(tmp_path)), len(str(tmp_path)) + 80):
        await run_cut(length)
    assert set((tmp_path / "got").read_text().splitlines()) == {"add a 10.0.0.0/24"}
