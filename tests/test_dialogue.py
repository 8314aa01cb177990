"""The Telnet and SSH dialogue, against command lines that differ from the lab's usual one."""

import asyncio
import shutil
import subprocess
from contextlib import asynccontextmanager
from pathlib import Path

import pytest

from agentsvc_drivers import dialogue
from agentsvc_drivers.device import Device
from agentsvc_drivers.errors import LoginRefused, Refused, Unreachable, Unusable
from agentsvc_drivers.ios import cli as ios_cli
from agentsvc_drivers.ios.platform import log_in
from agentsvc_policies.ios.planner import Block
from peers import relay
from tests.conftest import ROOT, eventually
from tests.router.harness import running

LINES = [f"deny ip host 240.0.{n >> 7}.{n % 128 * 2} any" for n in range(700)]


@asynccontextmanager
async def logged_in(**settings):
    login = {
        "platform": "cisco_ios",
        "host": "127.0.0.1",
        "username": "lab",
        "password": "lab",
        "enable_password": "lab",
    }
    terminal = await log_in(Device.model_validate(login | settings))
    try:
        yield terminal
    finally:
        await terminal.close()


async def test_it_logs_in_to_frrouting_and_configures_it(lab, tmp_path):
    """A command line that nobody here wrote."""
    home = next((p for p in (ROOT / ".venv/unpacked", Path("/")) if (p / "usr/lib/frr/zebra").exists()), None)
    if not home:
        pytest.skip("FRRouting is absent; scripts/test unpacks it")
    libraries = next(home.glob("usr/lib/*/frr"))
    (tmp_path / "zebra.conf").write_text("hostname frr-box\npassword first\nenable password second\n")
    shutil.copy(tmp_path / "zebra.conf", lab.sandbox.path("/run/zebra.conf"))
    lab.sandbox.run(
        None, "echo frrvty:x:64997:root | cat /etc/group - >/run/group; mount --bind /run/group /etc/group"
    )
    zebra = f"{home}/usr/lib/frr/zebra -u root -g root -f /run/zebra.conf -i /run/zebra.pid -z /run/zserv"
    script = f"LD_LIBRARY_PATH={libraries} {zebra} --vty_socket /run -A 127.0.0.1 -P 2601"
    script += " & read _; kill $!"
    login = {"transport": "telnet", "port": 2601, "password": "first", "enable_password": "second"}
    with (
        subprocess.Popen(lab.sandbox.command("inside", ["sh", "-c", script]), stdin=subprocess.PIPE),
        lab.entered("inside"),
    ):
        eventually(lambda: ":2601" in lab.sandbox.run("inside", "ss -ltn"))
        async with logged_in(**login) as terminal:
            await terminal.configure(
                [Block(None, [f"access-list mine seq {n} deny 240.0.0.{n}/32" for n in range(1, 101)])]
            )
            assert (await terminal.show("show ip access-list mine")).count(" 240.0.0.") == 100
            with pytest.raises(Refused, match=r"`access-list mine nonsense`.*Unknown command"):
                await terminal.configure([Block(None, ["access-list mine nonsense"])])
        with pytest.raises(LoginRefused):
            async with logged_in(**login | {"password": "wrong"}):
                pass


@pytest.mark.parametrize("transport", ["telnet", "ssh"])
async def test_a_long_host_name_behind_a_banner_of_prompts_one_byte_at_a_time(transport, tmp_path):
    settings = {
        "hostname": "a-host-name-of-30-characters-x",
        "banner": "#####\nfake#\nUsername: x",
        "byte_writes": True,
    }
    with running(**settings) as router:
        (tmp_path / "hosts").write_text(f"[127.0.0.1]:{router.ssh_port} {router.ssh_public_key}\n")
        port = getattr(router, f"{transport}_port")
        async with logged_in(transport=transport, port=port, known_hosts=tmp_path / "hosts") as terminal:
            await terminal.configure([Block("ip access-list extended A", LINES[:3])])
            assert (await terminal.show("show ip access-lists A")).count("deny") == 3


async def test_a_push_times_out_on_lack_of_progress_and_not_on_its_length(monkeypatch):
    monkeypatch.setattr(ios_cli, "SLOW_COMMAND_SECONDS", 0)
    with running(line_cost_ms=3, hang="hang") as router:
        async with logged_in(transport="telnet", port=router.telnet_port) as terminal:
            monkeypatch.setattr(dialogue, "SILENCE_SECONDS", 1)
            await terminal.configure([Block("ip access-list extended A", LINES)])
            with pytest.raises(Unreachable, match="no progress"):
                await terminal.show("show ip access-lists hang")


async def test_700_lines_arrive_over_a_round_trip_of_300_ms(monkeypatch):
    monkeypatch.setattr(dialogue, "SILENCE_SECONDS", 3)  # far less than the push takes
    with running() as router:
        far = asyncio.create_task(relay.serve("127.0.0.2", "127.0.0.1", router.telnet_port, 0.3))
        await asyncio.sleep(0.05)
        async with logged_in(
            transport="telnet", host="127.0.0.2", port=router.telnet_port, window=64
        ) as terminal:
            await terminal.configure([Block("ip access-list extended A", LINES)])
            assert (await terminal.show("show ip access-lists A")).count("deny") == 700
        far.cancel()


async def test_no_more_than_the_window_is_in_flight():
    with running(line_cost_ms=1) as router:
        async with logged_in(transport="telnet", port=router.telnet_port, window=10) as terminal:
            stream, ahead, most = terminal._dialogue.stream, 0, 0
            write, read = stream.write, stream.read

            async def counted_write(data):
                nonlocal ahead, most
                ahead += data.count(b"\r")
                most = max(most, ahead)
                await write(data)

            async def counted_read():
                nonlocal ahead
                data = await read()
                ahead -= data.count(b"#")
                return data

            stream.write, stream.read = counted_write, counted_read
            await asyncio.wait_for(terminal.configure([Block("ip access-list extended A", LINES[:100])]), 30)  # noqa: TID251
    assert most == 10


@pytest.mark.parametrize("transport", ["ssh", "netmiko"])
async def test_a_router_with_only_sha1_is_reached_by_the_setting_that_the_error_names(transport, tmp_path):
    with running(legacy_ssh=True) as router:
        (tmp_path / "hosts").write_text(f"[127.0.0.1]:{router.ssh_port} {router.ssh_public_key}\n")
        login = {"port": router.ssh_port, "known_hosts": tmp_path / "hosts"}
        with pytest.raises(Unusable, match="legacy_ssh: true"):
            async with logged_in(transport=transport, **login):
                pass
        async with logged_in(legacy_ssh=True, **login) as terminal:
            assert "15" in await terminal.show("show privilege")
