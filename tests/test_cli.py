"""The commands, run as users run them."""

import json
import re
import shutil
import signal
import subprocess
import sys
from contextlib import contextmanager
from pathlib import Path

import click
import pytest

from agentsvc.api.app import Api
from agentsvc.api.examples import POLICY_BODY, REPLY
from agentsvc.cli import main
from agentsvc.drafts import draft
from agentsvc.reports import Reply
from agentsvc_drivers.inventory import read_inventory
from tests.conftest import ROOT, cli, eventually
from tests.wire import Packet

A, SERVER = "192.0.2.7", "203.0.113.10"
EXAMPLES = ROOT / "policies" / "examples"
POLICIES = sorted(path for path in EXAMPLES.glob("*.yaml") if path.stem != "inventory")


@contextmanager
def serving(command, *arguments, **options):
    """A service in a process of its own, and what it says when it is ready."""
    line = [*command, "serve", "--port", "0", "--json", *map(str, arguments)]
    with subprocess.Popen(line, stdout=subprocess.PIPE, text=True, **options) as process:
        try:
            yield process, json.loads(process.stdout.readline())
        finally:
            process.terminate()


def one_line(done, status=1):
    output = done.stdout + done.stderr
    assert (done.returncode, output.count("\n")) == (status, 1), output
    return output


def test_every_command_has_an_example_in_its_help():
    def commands(command):
        yield command
        for each in getattr(command, "commands", {}).values():
            yield from commands(each)

    for command in commands(main):
        assert "Example:" in command.get_help(click.Context(command)), command.name


def test_the_openapi_spec_is_current_and_its_examples_are_valid():
    stale = "run: python -m agentsvc.api.app > openapi/openapi.json"
    assert json.loads((ROOT / "openapi" / "openapi.json").read_text()) == Api().openapi(), stale
    assert Reply.model_validate(REPLY).model_dump(mode="json") == REPLY
    for example in POLICY_BODY["requestBody"]["content"]["application/json"]["examples"].values():
        assert draft(example["value"]).name == example["value"]["name"]


def test_the_example_inventory_is_valid(tmp_path, monkeypatch):
    for name in ("GATEWAY_PASSWORD", "EDGE_PASSWORD", "EDGE_ENABLE"):
        monkeypatch.setenv(name, "x")
    (tmp_path / "keys").mkdir()
    (tmp_path / "keys" / "web-1").touch()
    inventory = read_inventory(Path(shutil.copy(EXAMPLES / "inventory.yaml", tmp_path)))
    assert inventory.select(["servers", "gateways"]) == ["web-1", "gateway-1"]


def test_the_examples_deploy_and_do_what_they_say(linux):
    linux.start(groups=["servers", "gateways"])
    for path in POLICIES:
        assert linux.api.apply(path.read_bytes())["deployment"]["status"] == "enforced"
    assert linux.wire.passes(
        Packet(A, SERVER, port=443),
        Packet(A, SERVER, port=22),
        Packet("192.0.2.9", SERVER, port=22),
        Packet("192.0.2.9", SERVER, port=3306),
        Packet("2001:db8:5::1", "2001:db8:1::1", "icmpv6", 128),
        Packet(A, SERVER, port=25, enters="inside"),
        Packet("192.0.2.25", SERVER, port=25, enters="inside"),
    ) == [True, False, True, False, True, False, True]


def test_compiled_rules_load_as_they_are_printed(linux):
    done = cli(
        "compile",
        EXAMPLES / "server-default-deny.yaml",
        "--platform",
        linux.device.platform,
        "--outside",
        "outside",
    )
    loader = "nft -f -" if linux.device.platform == "linux_nftables" else "sh -e"
    linux.run(f"{loader} <<'RULES'\n{done.stdout}RULES")
    assert linux.wire.passes(Packet(A, SERVER, port=22), Packet(A, SERVER, port=23)) == [True, False]


def test_bad_input_exits_2_with_the_file_line_and_field(fleet, tmp_path):
    path = tmp_path / "bad.yaml"
    path.write_text("rules:\n  - action: deny\n    source: 1.2.3\n")
    expected = f"Error: {path}: line 3: rules[0].source: '1.2.3' is not an IP address\n"
    assert one_line(cli("compile", path, "--platform", "linux_nftables"), 2) == expected
    assert one_line(fleet.start().cli("apply", path), 2) == expected
    assert "addresses[1]: '1.2.3' is not" in one_line(fleet.cli("block", A, "1.2.3"), 2)
    assert "ttl: '' is not a duration" in one_line(fleet.cli("block", A, "--ttl", ""), 2)
    assert "nothing is left" in one_line(fleet.cli("block", A, "224.0.0.1"), 2)
    assert fleet.api.get("/policies")["policies"] == []
    assert f"{path}: line 1: rules: unknown key" in cli("serve", "--inventory", path).stderr


def test_block_status_and_unblock(fleet):
    fleet.start()
    assert fleet.cli("block", A, "--ttl", "1h").returncode == 0
    assert fleet.cli("block", "192.0.2.0/24", "--tag", "ids").returncode == 0
    assert "block:admin:ids:from:192.0.2.0_24" in fleet.cli("status").stdout
    assert "still blocked by block:admin:ids:from:192.0.2.0_24" in fleet.cli("unblock", f"::ffff:{A}").stdout
    assert fleet.wire.passes(Packet(A, SERVER)) == [False]
    assert (
        json.loads(fleet.cli("unblock", "192.0.2.0/24", "--tag", "ids", "--json").stdout)["remaining"] == []
    )
    assert fleet.wire.passes(Packet(A, SERVER)) == [True]
    fleet.enforce({"action": "permit", "destination": SERVER}, name="vip", priority=500)
    shadowed = fleet.cli("block", SERVER, "--destination")
    assert shadowed.returncode == 1
    assert "shadowed by vip" in shadowed.stdout


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"username": "lab", "password": "hunter2", "ssh_key": None}, "wrong user name or password"),
        ({"known_hosts": "none"}, "pin it with `agentsvc device trust`"),
        ({"port": 2}, "cannot reach 198.18.0.1 port 2: connection refused"),
        ({"username": "lab"}, "log in as root, or set `sudo: true`"),
        ({"ssh_key": "known_hosts"}, "cannot use the SSH key"),
    ],
)
def test_a_login_that_fails_is_one_clear_line(fleet, settings, message, caplog):
    output = one_line(cli("device", "check", fleet.name, "--inventory", fleet.inventory(**settings)))
    assert message in output
    fleet.start(wait=False, **settings)
    eventually(lambda: message in fleet.state()["error"])
    done = fleet.cli("block", A, "--wait", "1")
    assert done.returncode == 1
    assert message in done.stdout
    assert not re.search("hunter2|Traceback", output + done.stdout + done.stderr + caplog.text)


def test_trust_pins_a_key_and_does_not_replace_one_unasked(fleet):
    def device(*arguments):
        return cli("device", *arguments, fleet.name, "--inventory", fleet.inventory(known_hosts="pinned"))

    assert "not the fingerprint given" in one_line(device("trust", "--fingerprint", "SHA256:x"))
    assert "now trusted" in one_line(device("trust"), 0)
    assert device("check").returncode == 0
    other = fleet.lab.inventory.with_name("key.pub").read_text()
    (fleet.folder / "pinned").write_text(f"# mine\n{fleet.device.management} {other}")
    assert "differs from the one" in one_line(device("check"))
    assert "add --replace" in one_line(device("trust"))
    assert device("trust", "--replace").returncode == device("check").returncode == 0
    assert (fleet.folder / "pinned").read_text().startswith("# mine\n")


def test_no_service_is_one_clear_line():
    assert "no token in" in one_line(cli("status"))
    assert "is `agentsvc serve` running?" in one_line(
        cli("status", "--token", "x", "--url", "http://127.0.0.1:1")
    )


def test_two_labs_run_at_once_and_leave_nothing_even_when_killed(root, tmp_path):
    def host_network():
        return subprocess.run(
            "ip link; ip route; ip netns; nft list ruleset", shell=True, capture_output=True
        ).stdout

    command, before = [sys.executable, "-m", "agentsvc"], host_network()
    one, two = tmp_path / "one", tmp_path / "two"
    with (
        serving(command, "--lab", "--state", one) as (first, ready),
        serving(command, "--lab", "--state", two) as (second, _),
    ):
        assert (one / "admin.token").stat().st_mode & 0o777 == 0o600
        assert "another agentsvc is using" in one_line(cli("serve", "--lab", "--state", one, "--port", 0))
        assert cli("block", "198.18.1.2", "--state", one, "--url", ready["url"]).returncode == 0
        ping = ("outside", "--", "ping", "-c1", "-W0.3", "198.19.1.2")
        assert [cli("lab", "exec", "--state", state, *ping).returncode for state in (one, two)] == [1, 0]
        assert "no lab has its state" in one_line(cli("lab", "exec", "--state", tmp_path, "inside", "true"))
        assert "has no node 'x'" in one_line(cli("lab", "exec", "--state", one, "x", "true"))
        assert host_network() == before
        space = cli("lab", "exec", "--state", one, "inside", "readlink", "/proc/self/ns/pid").stdout.strip()
        first.send_signal(signal.SIGKILL)
        second.send_signal(signal.SIGINT)
        assert second.wait() == 0
    eventually(
        lambda: (
            space
            not in subprocess.run(
                "readlink /proc/*/ns/pid", shell=True, capture_output=True, text=True
            ).stdout
        )
    )
