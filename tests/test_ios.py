"""The IOS driver against the emulated router, with real packets."""

import threading
from contextlib import contextmanager

import pytest

from agentsvc.client import ApiError
from agentsvc_drivers.errors import Unreachable
from agentsvc_drivers.ios import scan, swap
from agentsvc_drivers.ios.cli import Cli
from agentsvc_drivers.ios.platform import Ios
from agentsvc_policies.ios import edits
from tests.conftest import cli, eventually
from tests.wire import Packet

A, B, SERVER = "192.0.2.7", "198.51.100.7", "203.0.113.10"
DENY_A, DENY_B = {"action": "deny", "source": A}, {"action": "deny", "source": B}
FROM_A, FROM_B = Packet(A, SERVER), Packet(B, SERVER)
HOSTS = [f"240.0.{n >> 7}.{n % 128 * 2}" for n in range(300)]
MANY = {"action": "deny", "source": HOSTS}
TRANSPORTS = ["telnet", "ssh", "http", "https", "netmiko", "napalm"]
THEIRS = [
    "ip access-list extended THEIR-LIST",
    "permit tcp any any eq www",
    "permit udp any any eq domain log",
]
BIND_THEIRS = ["interface GigabitEthernet0/0", "ip access-group THEIR-LIST in"]


def post(site, *rules, name="test", **options):
    return site.api.apply({"name": name, "rules": list(rules)}, **options)["deployment"]


def planned(site, *rules, name="test"):
    return [line.strip() for line in post(site, *rules, name=name, dry_run=True)["devices"][0]["commands"]]


def lists(site):
    return [line for line in site.ios("show access-lists").splitlines() if "list agentsvc" in line]


def timer_is_pending(site):
    return "No Rollback" not in site.ios("show archive config rollback timer")


@contextmanager
def traffic(site, packets, verdicts):
    """Send the packets over and over while the block runs. They must always get these verdicts."""
    stop, seen = threading.Event(), []

    def send():
        while not stop.is_set() and len(seen) < 3000:
            seen.append(site.wire.passes(*packets * 20))

    thread = threading.Thread(target=send)
    thread.start()
    try:
        yield
    finally:
        stop.set()
        thread.join()
    assert seen
    assert all(each == verdicts * 20 for each in seen)


@pytest.mark.parametrize("transport", TRANSPORTS)
def test_each_transport_swaps_edits_and_withdraws(router, transport):
    classic = transport.startswith("http") and router.device.profile == "ios15"
    sources = [A] if classic else [A, "2001:db8::1"]
    packets = [FROM_A, FROM_B, Packet("2001:db8::1", "2001:db8::2")]
    router.start(transport=transport, save=transport == "napalm")
    router.enforce({"action": "deny", "source": sources})
    assert router.wire.passes(*packets) == [False, True, classic]
    result = router.enforce(DENY_B)
    assert (result["added"], result["removed"]) == (1, len(sources))
    assert router.wire.passes(*packets) == [True, False, True]
    assert router.cli("withdraw", "test").returncode == 0
    assert router.wire.passes(*packets) == [True] * 3
    assert not timer_is_pending(router)


@pytest.mark.parametrize("transport", ["telnet", "http", "netmiko", "napalm"])
def test_a_refused_line_is_named_and_the_list_restored(xe, transport):
    xe.start(transport=transport, save=transport == "napalm")
    permit = {"action": "permit", "service": "tcp/1"}
    xe.enforce(permit, DENY_A)
    before = xe.ios("show ip access-lists")
    xe.misbehave(refuse="192.0.2.3 ")
    deployment = post(xe, permit, {"action": "deny", "source": [f"192.0.2.{n}" for n in (1, 3, 5, 9)]})
    assert deployment["status"] == "failed"
    assert "deny ip host 192.0.2.3 any" in deployment["devices"][0]["error"]
    assert xe.ios("show ip access-lists") == before


@pytest.mark.parametrize("rule", [DENY_B, MANY], ids=["edit", "swap"])
def test_read_back_catches_a_line_that_was_dropped_in_silence(router, rule):
    router.enforce(DENY_A)
    router.misbehave(drop=f"deny.*({B}|{HOSTS[7]} )")
    assert "read-back failed" in post(router, rule)["devices"][0]["error"]
    assert router.wire.passes(FROM_A, Packet(HOSTS[0], SERVER)) == [False, True]
    assert len(lists(router)) == 1


def test_a_small_change_is_an_edit_and_a_large_one_a_swap_of_one_shared_list(router):
    router.enforce(DENY_A)
    assert planned(router, DENY_B, name="other") == [
        "ip access-list extended agentsvc-1",
        f"3000001 deny ip host {B} any",
        "exit",
    ]
    commands = planned(router, MANY)
    assert commands.count("ip access-group agentsvc-2 in") == 2
    assert commands.count("ip access-list extended agentsvc-2") == 1
    assert commands[-1] == "no ip access-list extended agentsvc-1"


def test_lists_part_for_a_direction_and_join_again(router):
    router.enforce(DENY_A)
    with traffic(router, [FROM_A, Packet(B, SERVER, enters="inside")], [False, True]):
        router.enforce(DENY_B, name="inbound", direction="inbound")
        assert len(lists(router)) == 2
        router.withdraw("inbound")
    assert len(lists(router)) == 1


@pytest.mark.parametrize("short_list", [1000, 0], ids=["swap", "stand-ins"])
def test_an_entry_that_must_move_is_never_missing(router, monkeypatch, short_list):
    monkeypatch.setattr(edits, "_SHORT_LIST", short_list)
    permit = {"action": "permit", "service": "tcp/1"}
    router.enforce(DENY_A, permit)
    with traffic(router, [FROM_A, FROM_B], [False, True]):
        router.enforce(permit, DENY_A)
        assert router.ios("show ip access-lists").index("eq 1") < router.ios("show ip access-lists").index(A)
        router.enforce(permit, DENY_A | {"log": True})
    assert f"{A} any log" in router.ios("show ip access-lists")
    assert "127.255.255.255" not in router.ios("show ip access-lists")


def test_a_reload_renumbers_and_edits_still_land_in_the_right_place(router):
    router.start(transport="http", save=True)  # no connection is lost, so nothing tells of the reload
    router.enforce({"action": "deny", "source": HOSTS[:50]}, name="many")
    router.enforce(DENY_A)
    with pytest.raises(EOFError):
        router.ios("emulator reload")
    router.withdraw()
    for count in range(12):  # more than fit between two numbers
        router.enforce({"action": "permit", "source": HOSTS[count]}, name=f"p{count}", priority=200 + count)
    sources = (A, HOSTS[0], HOSTS[11], HOSTS[12])
    assert router.wire.passes(*(Packet(source, SERVER) for source in sources)) == [True, True, True, False]
    assert lists(router) == ["Extended IP access list agentsvc-1"]


@pytest.mark.parametrize(
    "lines",
    [
        ["no ip access-list extended agentsvc-1"],
        ["interface Gi0/0", "no ip access-group agentsvc-1 in"],
        ["ip access-list extended agentsvc-1", "5 permit ip host 192.0.2.7 any"],
    ],
    ids=["deleted", "unbound", "edited"],
)
@pytest.mark.parametrize("noticed_by", ["check", "change"])
def test_tampering_is_repaired(xe, monkeypatch, lines, noticed_by):
    monkeypatch.setattr(Ios, "check_seconds", 0.2 if noticed_by == "check" else 1000)
    xe.enforce(DENY_A)
    xe.configure(*lines)
    with traffic(xe, [Packet("192.0.2.9", SERVER)], [True]):
        xe.enforce(DENY_B, name="b") if noticed_by == "change" else eventually(
            lambda: xe.state()["drift_repaired_at"]
        )
    assert xe.wire.passes(FROM_A) == [False]


def test_a_bound_list_is_not_replaced_unasked(xe):
    xe.configure(*THEIRS, *BIND_THEIRS)
    [result] = post(xe.start(), DENY_A)["devices"]
    assert "THEIR-LIST is already bound in on GigabitEthernet0/0; set `adopt: true`" in result["error"]
    assert "set `adopt: true`" in cli("device", "check", xe.name, "--inventory", xe.inventory()).stdout
    assert lists(xe) == []


def test_adopting_and_releasing_leave_no_moment_unfiltered(router, monkeypatch):
    monkeypatch.setattr(Ios, "check_seconds", 0.2)
    router.configure(
        *THEIRS, *BIND_THEIRS, "access-list 7 deny 192.0.2.0 0.0.0.127", "access-list 7 permit any"
    )
    router.configure("interface GigabitEthernet0/1", "ip access-group 7 in")
    before = router.ios("show running-config")
    packets = [
        Packet(B, SERVER, port=23),
        FROM_B,
        Packet("192.0.2.9", B, enters="inside"),
        Packet(B, A, enters="inside"),
    ]
    with traffic(router, packets, [False, True, False, True]):
        router.start(adopt=True).enforce(DENY_A)
        router.start(adopt=True).enforce(MANY, name="many")
    assert router.wire.passes(FROM_A, Packet(B, SERVER, port=22)) == [False, False]
    router.configure(THEIRS[0], "permit tcp any any eq 22")
    eventually(lambda: router.wire.passes(Packet(B, SERVER, port=22)) == [True])
    router.stop()
    router.configure(THEIRS[0], "no 30")
    with traffic(router, packets, [False, True, False, True]):
        assert cli("device", "release", router.name, "--inventory", router.inventory()).returncode == 0
    assert router.ios("show running-config") == before


def test_with_no_inside_interface_outbound_traffic_is_filtered_as_it_leaves(xe):
    xe.start(interfaces={"outside": "gi0/0"}).enforce({"action": "deny", "destination": A})
    assert xe.wire.passes(Packet(SERVER, A, enters="inside"), Packet(SERVER, B, enters="inside")) == [
        False,
        True,
    ]
    assert xe.enforce({"action": "deny", "destination": A})["added"] == 0


def test_a_change_of_placement_moves_the_lists(xe):
    xe.enforce(DENY_A)
    with traffic(xe, [FROM_A, FROM_B], [False, True]):
        xe.start(placement="egress")
        eventually(lambda: xe.state()["entries"])
    bindings = [
        line.split()[-1] for line in xe.ios("show running-config | include access-group").splitlines()
    ]
    assert bindings == ["out", "out"]


@pytest.mark.parametrize("transport", ["telnet", "ssh", "http"])
def test_denying_everything_on_the_management_interface_keeps_our_own_login(xe, transport):
    settings = {"transport": transport, "interfaces": {"outside": ["Gi0/0", "Gi0/2"], "inside": "Gi0/1"}}
    xe.start(**settings).enforce({"action": "deny", "source": "any"}, direction="both")
    xe.start(**settings).withdraw()


def test_save_writes_the_startup_configuration_and_the_default_does_not(router):
    router.enforce(DENY_A)
    assert A not in router.ios("show startup-config")
    router.start(save=True).enforce(DENY_B)
    assert B in router.ios("show startup-config")


def test_capacity_counts_both_lists_of_a_swap(xe):
    permit = {"action": "permit", "service": "tcp/1"}
    xe.start(capacity=400).enforce(MANY, permit)
    [result] = post(xe, permit, MANY)["devices"]  # every entry would move, so it cannot be an edit
    assert (result["status"], result["error"]) == (
        "failed",
        "it would hold 608 entries, and its capacity is 400;"
        " `optimize: true` in its policies may make them fit",
    )
    with pytest.raises(ApiError, match="it comes to 600 entries, and the capacity is 400"):
        post(xe, MANY | {"service": ["tcp/1", "udp/1"]})


@pytest.mark.parametrize("count", [20, 300], ids=["edit", "swap"])
def test_a_hardware_error_in_the_log_fails_the_deployment(xe, count):
    permit = {"action": "permit", "service": "tcp/1"}
    xe.enforce(permit, DENY_A)
    xe.misbehave(tcam_entries=20)
    deployment = post(xe, permit, {"action": "deny", "source": [A, *HOSTS[:count]]})
    assert deployment["status"] == "failed"
    assert "%ACL_ERRMSG-4-UNLOADED" in deployment["devices"][0]["error"]
    assert xe.wire.passes(FROM_A, FROM_B, Packet(HOSTS[0], SERVER)) == [False, True, True]
    assert not timer_is_pending(xe)


def test_an_overflow_is_remembered_across_a_cut_connection_and_not_repeated(xe):
    xe.enforce({"action": "deny", "source": HOSTS[:20]}, name="many")
    xe.misbehave(tcam_entries=xe.state()["entries"], cut_after=5)
    assert post(xe, DENY_A)["status"] == "partial"
    assert xe.wire.passes(FROM_B) == [True]
    logged = xe.ios("show logging | include UNLOADED")
    assert "overflowed" in post(xe, DENY_B, name="next")["devices"][0]["error"]
    assert xe.ios("show logging | include UNLOADED") == logged


def test_an_adopted_list_that_is_deleted_or_outgrows_the_hardware_opens_nothing(xe, monkeypatch):
    monkeypatch.setattr(Ios, "check_seconds", 0.1)
    packets = [Packet(B, SERVER, port=23), FROM_B]
    xe.configure(*THEIRS, *BIND_THEIRS)
    xe.start(adopt=True).enforce(DENY_A)
    xe.misbehave(tcam_entries=xe.state()["entries"])
    xe.configure(THEIRS[0], "permit tcp any any eq 22")
    eventually(lambda: "overflowed" in (xe.state()["error"] or ""))
    assert xe.wire.passes(*packets) == [False, True]
    xe.misbehave(tcam_entries=0)
    xe.start(adopt=True).enforce(DENY_A)
    xe.configure(f"no {THEIRS[0]}")
    eventually(lambda: "THEIR-LIST is gone" in (xe.state()["error"] or ""))
    assert xe.wire.passes(*packets) == [False, True]
    assert "empty or missing" in post(xe.start(adopt=True), DENY_B)["devices"][0]["error"]
    xe.stop()
    assert "THEIR-LIST is gone" in cli("device", "release", xe.name, "--inventory", xe.inventory()).stderr
    assert xe.wire.passes(*packets) == [False, True]


def test_a_long_list_shows_a_stray_permit_and_an_edit_that_somebody_elses_timer_undid(xe, monkeypatch):
    xe.enforce(MANY, name="many")
    xe.configure("ip access-list extended agentsvc-1", f"1 permit tcp host {A} any")
    xe.enforce(DENY_A)
    assert xe.wire.passes(FROM_A) == [False]
    monkeypatch.setattr(Ios, "check_seconds", 0.2)
    monkeypatch.setattr(Ios, "most_entries_checked", 0)
    monkeypatch.setattr(scan, "ENTRIES_A_CHECK", 1)
    xe.start().enforce(DENY_A)
    with xe.console() as console:
        console.run("configure terminal revert timer 30")
    xe.enforce(DENY_B, name="b")
    xe.ios("configure revert now")
    eventually(lambda: xe.state()["drift_repaired_at"])
    assert xe.wire.passes(FROM_B) == [False]


def test_sending_a_block_again_puts_back_its_entry_in_a_long_list(xe):
    xe.enforce(MANY, name="many")
    xe.enforce(DENY_A)
    number = xe.ios(f"show ip access-lists agentsvc-1 | include {A}").split()[0]
    xe.configure("ip access-list extended agentsvc-1", f"no {number}")
    assert xe.wire.passes(FROM_A) == [True]
    xe.enforce(DENY_A)
    assert xe.wire.passes(FROM_A) == [False]


def test_http_with_a_connection_for_each_request(xe, caplog):
    xe.misbehave(http_requests=1)
    xe.start(transport="http").enforce(DENY_A)
    eventually(lambda: xe.state()["cpu_percent"] is not None)
    assert xe.cli("block", B).returncode == 0
    assert "internal error" not in caplog.text


def test_a_swap_is_undone_if_no_new_login_works(xe, monkeypatch):
    xe.enforce(DENY_A)

    async def locked_out(self, timed):
        self._log_in = refuse
        await confirm(self, timed)

    async def refuse():
        raise Unreachable("no answer")

    confirm = swap.Swapper._confirm_anew
    monkeypatch.setattr(swap.Swapper, "_confirm_anew", locked_out)
    assert "no new login works" in post(xe, MANY)["devices"][0]["error"]
    assert xe.wire.passes(FROM_A, Packet(HOSTS[0], SERVER)) == [False, True]
    assert not timer_is_pending(xe)


def test_a_swap_that_is_cut_off_is_reverted_by_the_timer_and_done_again(xe, monkeypatch):
    async def cut_once_between_the_bindings(*arguments):
        xe.misbehave(**next(settings, {"minute_seconds": 60}))
        await configure(*arguments)

    xe.enforce(DENY_A, name="first")
    settings, configure = iter([{"minute_seconds": 0.5, "cut_after": 3}]), Cli.configure_timed
    monkeypatch.setattr(Cli, "configure_timed", cut_once_between_the_bindings)
    reverts = xe.ios("show logging | include ROLLBACK_START")
    with traffic(xe, [FROM_A, FROM_B], [False, True]):
        assert post(xe, MANY)["status"] == "enforced"
    assert xe.ios("show logging | include ROLLBACK_START") not in reverts
    assert not timer_is_pending(xe)
    assert len(lists(xe)) == 1


@pytest.mark.parametrize("is_lock_out", [False, True])
def test_only_rules_that_twice_needed_the_timer_are_given_up(xe, monkeypatch, is_lock_out):
    async def cut_off(self, timed):
        if next(cuts, None) is None:
            return await confirm(self, timed)
        xe.ios("configure revert now")
        raise Unreachable("no answer")

    xe.enforce(DENY_A, name="first")
    cuts, confirm = iter(range(2)), swap.Swapper._confirm_anew
    monkeypatch.setattr(swap.Swapper, "_confirm_anew", cut_off)
    if is_lock_out:
        monkeypatch.setattr(swap, "_TIMER_SECONDS", 0)
    [result] = post(xe, {"action": "permit", "source": B}, MANY)["devices"]
    assert (result["status"], "twice cut" in (result["error"] or "")) == (
        "failed" if is_lock_out else "enforced",
        is_lock_out,
    )
    xe.enforce(MANY, name="other")
    assert xe.wire.passes(FROM_A, Packet(HOSTS[0], SERVER)) == [False, False]


def test_somebody_elses_timer_is_never_confirmed(xe):
    xe.enforce(DENY_A)
    with xe.console() as console:
        console.run("configure terminal revert timer 30")
    reply = xe.api.apply({"name": "test", "rules": [MANY]}, wait=0)
    assert "revert timer is running" in eventually(lambda: xe.results_of(reply)[0]["error"])
    assert xe.status_of(reply) == "pending"
    assert timer_is_pending(xe)
    xe.ios("configure confirm")
    eventually(lambda: xe.wire.passes(Packet(HOSTS[0], SERVER)) == [False])


def test_a_router_without_archive_works_and_check_says_what_it_lacks(xe):
    xe.configure("archive", "no path")
    before = xe.ios("show running-config")
    done = cli("device", "check", xe.name, "--inventory", xe.inventory())
    assert done.returncode == 0
    assert "no revert timer" in done.stdout
    assert xe.ios("show running-config") == before
    xe.enforce(DENY_A)


@pytest.mark.parametrize("transport", ["telnet", "ssh"])
def test_an_awkward_terminal(xe, transport):
    long = "2001:db8:1111:2222:3333:4444:5555"
    rule = {"action": "deny", "source": f"{long}:1", "destination": f"{long}:2", "service": "tcp/1000-2000"}
    faults = {
        "banner": "#######\\nWelcome#",
        "ignore_terminal": "true",
        "syslog_every": 3,
        "byte_writes": "true",
    }
    with xe.console() as console:
        try:
            console.socket.sendall("".join(f"emulator set {k} {v}\r" for k, v in faults.items()).encode())
            console.exchange("!set\r", "!set")
            xe.start(transport=transport)
            xe.enforce(rule | {"source_port": "1024-65535"}, {"action": "deny", "source": HOSTS[:40]})
        finally:
            console.exchange("".join(f"emulator set {name}\r" for name in faults) + "!reset\r", "!reset")
    assert xe.wire.passes(Packet(f"{long}:1", f"{long}:2", port=1500), Packet(HOSTS[39], SERVER)) == [
        False,
        False,
    ]


@pytest.mark.parametrize(
    ("rule", "message"),
    [
        ({"action": "reject", "source": A}, "rules[0].action: on rt-xe, IOS access lists have no reject"),
        ({"action": "limit", "source": A, "rate": "1Mbps"}, "have no limit"),
        ({"action": "permit", "state": "new"}, "rules[0].state: on rt-xe, IOS access lists keep no state"),
        ({"action": "deny", "service": "sctp/9"}, "SCTP ports"),
        ({"action": "deny", "source": "2001:db8::/ffff:0:ffff::"}, "not contiguous"),
        ({"action": "deny", "destination": "198.18.4.1", "service": "tcp/22"}, "sent to the router itself"),
    ],
)
def test_what_ios_cannot_express_is_refused_by_name(xe, rule, message):
    with pytest.raises(ApiError) as caught:
        post(xe.start(placement="egress"), rule)
    assert message in str(caught.value)
    assert xe.api.get("/deployments")["deployments"] == []


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        *(({"transport": t, "password": "hunter2"}, "wrong user name or password") for t in TRANSPORTS[:5]),
        ({"enable_password": "hunter2"}, "refused the enable_password"),
        *(
            ({"transport": t, "port": 2}, "cannot reach 198.18.0.4 port 2")
            for t in ("telnet", "http", "netmiko")
        ),
        ({"enable_password": None}, "needs an enable_password"),
        ({"transport": "netmiko", "known_hosts": "none"}, "agentsvc device trust"),
        ({"transport": "https", "certificate": None}, "agentsvc device trust"),
        ({"interfaces": {"outside": "Gi9/9"}}, "has no interface Gi9/9"),
    ],
)
def test_a_login_that_fails_is_one_clear_line(xe, settings, message):
    done = cli("device", "check", xe.name, "--inventory", xe.inventory(**settings))
    [line] = (done.stdout + done.stderr).splitlines()
    assert message in line
    assert "hunter2" not in line


def test_trust_pins_a_certificate(xe):
    path = xe.inventory(transport="https", certificate="pinned.pem")
    assert [
        cli("device", verb, xe.name, "--inventory", path).returncode for verb in ("check", "trust", "check")
    ] == [1, 0, 0]


def test_rules_report_their_owner_and_hits_and_the_cpu_is_read(xe):
    xe.enforce(DENY_A, name="mine")
    xe.wire.passes(*[FROM_A] * 3)
    rules = xe.api.get(f"/devices/{xe.name}/rules")["rules"]
    assert [rule["packets"] for rule in rules if rule["policy"] == "mine"] == [3]
    eventually(lambda: xe.state()["cpu_percent"] is not None)
