"""The recipes of docs/detectors.md, from a detector's input to a dropped packet and back."""

import json
import os
import shutil
import signal
import subprocess
import sys
import time
from contextlib import closing, contextmanager, suppress
from pathlib import Path

import pytest
import requests

from agentsvc.errors import ServiceError
from agentsvc.integrations.crowdsec import Bouncer, go_seconds
from agentsvc.integrations.tail import Tail
from tests.conftest import ROOT, eventually
from tests.recipes import SERVER, A, B, held, mock_server, passing, recipe
from tests.test_alerts import PAYLOADS, eve, seconds_left
from tests.test_cli import one_line
from tests.wire import Packet

UNPACKED = Path(sys.prefix, "unpacked")


def unpacked(program):
    if not (path := UNPACKED / "usr" / "bin" / program).exists():
        pytest.skip(f"scripts/test unpacks {program}")
    return str(path)


@contextmanager
def running(site, script):
    """A shell script on the lab's service host."""
    command = site.lab.sandbox.command("service", ["sh", "-c", f"PATH={sys.prefix}/bin:$PATH\n{script}"])
    with subprocess.Popen(command, start_new_session=True, stderr=subprocess.PIPE, text=True) as process:
        try:
            yield process
        finally:
            os.killpg(process.pid, signal.SIGKILL)
            print(process.stderr.read())


def header_file(site, **limits):
    (path := site.folder / "headers").write_text(f"Authorization: Bearer {site.token(**limits)}\n")
    return path


def test_real_fail2ban_bans_from_a_log_line_and_unbans(nft, tmp_path):
    client, folder, log = unpacked("fail2ban-client"), tmp_path / "fail2ban", tmp_path / "auth.log"
    shutil.copytree(UNPACKED / "etc" / "fail2ban", folder)
    shutil.copy(ROOT / "examples" / "fail2ban" / "agentsvc.conf", folder / "action.d")
    headers = header_file(nft.start(protected=[B]))
    jail = recipe("detectors", "[sshd]", nft.url, "", **{"/etc/fail2ban/agentsvc.headers": headers})
    other = jail.replace("[sshd]", "[forever]") + "filter = sshd\nbantime = -1\nmaxretry = 99\n"
    own = f"logpath = {log}\nbackend = polling\n"
    (folder / "jail.local").write_text(f"[DEFAULT]\nusedns = no\nignoreself = false\n{jail}{own}{other}{own}")
    (folder / "fail2ban.local").write_text(
        f"[Definition]\nallowipv6 = yes\nlogtarget = {tmp_path}/log\nsocket = {tmp_path}/s\n"
        f"pidfile = {tmp_path}/pid\ndbfile = None\n"
    )
    failure = (
        time.strftime("%b %d %H:%M:%S") + " web sshd[{}]: Failed password for root from {} port 4 ssh2\n"
    )
    log.write_text("".join(failure.format(*each) * 5 for each in enumerate((B, A, "2001:db8::7"), 1)))
    command = f"PYTHONPATH={UNPACKED}/usr/lib/python3/dist-packages {sys.executable} {client} -c {folder}"
    with running(nft, f"{command} -f start"):
        eventually(
            lambda: nft.wire.passes(Packet(A, SERVER), Packet("2001:db8::7", "2001:db8:1::1")) == [False] * 2
        )
        assert passing(nft, B) == [True]
        assert "nothing is left to block" in (tmp_path / "log").read_text()
        nft.run(f"{command} set sshd unbanip 2001:db8::7", "service")
        assert 500 < seconds_left(nft) <= 600
        nft.run(f"{command} set forever banip {A}", "service")
        eventually(lambda: seconds_left(nft) > 86_000)
        nft.run(f"{command} set sshd unbanip {A}", "service")
        assert passing(nft, A) == [False]
        nft.run(f"{command} stop", "service")
        eventually(lambda: passing(nft, A) == [True])
    assert headers.read_text().split()[-1] not in (tmp_path / "log").read_text()


def test_real_alertmanager_blocks_while_an_alert_fires(nft, tmp_path):
    program, url = unpacked("prometheus-alertmanager"), "http://127.0.0.1:9093/api/v2/alerts"
    (tmp_path / "token").write_text(nft.start(protected=[B]).token() + "\n")
    paths = {"/etc/prometheus/agentsvc.token": tmp_path / "token"}
    (tmp_path / "am.yml").write_text(recipe("detectors", "webhook_configs", nft.url, "", **paths))
    templates = UNPACKED / "usr" / "share" / "prometheus"

    def post(**more):
        alerts = [{"labels": {"alertname": "Flood", "source_ip": address}} | more for address in (B, A)]
        with suppress(requests.ConnectionError), requests.Session() as session:
            session.trust_env = False
            return session.post(url, json=alerts).ok

    start = f"{program} --config.file={tmp_path}/am.yml --storage.path={tmp_path}/data"
    start += " --web.listen-address=127.0.0.1:9093 --cluster.listen-address="
    # Debian's build reads its templates from /usr/share. The mount is this process's alone.
    with running(nft, f"unshare --mount sh -c 'mount --bind {templates.parent} /usr/share && {start}'"):
        eventually(post)
        eventually(lambda: passing(nft, A, B) == [False, True])
        assert 7000 < seconds_left(nft) <= 7200
        assert post(endsAt=time.strftime("%FT%TZ", time.gmtime(time.time() + 1)))
        eventually(lambda: passing(nft, A) == [True])


def test_following_suricata_across_rotation(nft, tmp_path):
    log, token = tmp_path / "eve.json", nft.start().token()
    log.write_bytes(eve("192.0.2.1"))
    script = recipe("detectors", "follow suricata", nft.url, token, **{"/var/log/suricata/eve.json": log})
    with running(nft, f"export AGENTSVC_URL={nft.url}\n{script}") as process:
        assert "following" in process.stderr.readline()
        with log.open("ab") as file:
            file.write(b'{"alert" torn\n')
            log.rename(tmp_path / "eve.json.1")
            log.write_bytes(eve() * 10_000 + eve(SERVER, B))
            file.write(eve("192.0.2.2"))
        eventually(lambda: passing(nft, A, B, "192.0.2.2") == [False] * 3)
    assert held(nft) == {A, B, "192.0.2.2"}
    assert len(nft.events("apply")) == 3


def test_a_log_of_any_length_is_read_once_and_a_wrong_line_is_named(nft, tmp_path):
    flows = b'{"event_type":"flow"}\n' * 200_001
    (log := tmp_path / "eve.json").write_bytes(flows + b"07/12/2022-11:26:34 [**] ET SCAN\n" + eve().strip())
    done = nft.start().cli("follow", "suricata", log, "--once", "--home", SERVER)
    assert f"{log}, line 200002: is not an EVE record" in done.stdout
    assert (done.returncode, held(nft)) == (1, {A})


def test_a_tail_gives_each_whole_line_once(tmp_path):
    (log := tmp_path / "log").write_bytes(b"old\nhalf")

    def after(data, path=log, mode="ab"):
        with path.open(mode) as file:
            file.write(data)
        return [line for lines in tail.batches() for line in lines]

    with closing(Tail(log)) as tail:
        assert after(b" of an old one\none\ntw") == [b"one"]
        assert after(b"o\n") == [b"two"]
        assert after(b"truncated, and longer than it was before\n", mode="wb")[0].startswith(b"truncated")
        assert after(b"x\n", mode="wb") == [b"x"]
        assert after(b"renamed\n", old := log.rename(tmp_path / "log.1")) == [b"renamed"]
        assert after(b"new\n") == [b"new"]
        assert after(b"late\n", old) == [b"late"]
        assert after(bytes(10 << 20) + b"\nshort\n") == [b"short"]


@contextmanager
def crowdsec(*replies):
    """A mock of the local API. It gives each reply once, then no news, and keeps the queries."""
    replies, queries = list(replies), []

    def answer(http):
        is_known = http.headers["X-Api-Key"] == "KEY" and http.path.startswith("/v1/decisions/stream?")
        reply = 403 if not is_known else replies.pop(0) if replies else {"new": None, "deleted": None}
        queries.append("startup=true" in http.path)
        return reply if isinstance(reply, int) else 200, reply

    with mock_server(answer) as url:
        yield url, queries


def ban(value, **more):
    return {"scope": "Ip", "type": "ban", "value": value, "duration": "3h59m55.756182786s"} | more


def test_the_bouncer_follows_crowdsec_and_catches_up_after_a_failure(nft):
    agent, gone = nft.start(protected=[B]).client("crowdsec"), "-18897h25m52.8s"
    agent.block("192.0.2.99")
    others = [ban("FR", scope="Country"), ban("192.0.2.1", type="captcha"), ban("192.0.2.2", duration=gone)]
    nets = ban("240.0.0.0/24"), ban("240.0.0.9/24")  # one prefix, spelled twice
    with crowdsec(
        {
            "new": [ban(A), ban(f"{A}/32", scope="range"), ban(B), *nets, *others],
            "deleted": None,
        },
        {"new": [ban("240.0.0.0/24"), ban(1)], "deleted": [ban(A), ban("240.0.0.0/24"), ban("192.0.2.3")]},
        {"new": None, "deleted": [ban(f"{A}/32", scope="range", duration=gone), nets[1]]},
        500,
        {},
        {"new": [ban("192.0.2.4", duration="200h0m0s")], "deleted": []},
    ) as (url, queries):
        bouncer = Bouncer(agent, url, "KEY")
        for expected in ({A, "240.0.0.0_24"}, {A, "240.0.0.0_24"}, {"240.0.0.0_24"}):
            bouncer.poll(wait=5)
            assert held(nft) == {"192.0.2.99", *expected}
            assert passing(nft, A, B) == [A not in expected, True]
        for _ in range(2):
            with pytest.raises(ServiceError):
                bouncer.poll()
        assert "240.0.0.0_24" in held(nft)
        bouncer.poll()
        assert held(nft) == {"192.0.2.99", "192.0.2.4"}
        assert queries == [True, False, False, False, True, True]
        assert "refused the key" in one_line(nft.cli("follow", "crowdsec", url, "--crowdsec-key", "wrong"))
    assert [go_seconds(text) for text in ("1h2m3.5s", "-2m0s", "500ms", "0s")] == [3723.5, -120, 0.5, 0]


@pytest.mark.skipif(not PAYLOADS.exists(), reason="../shared/data is absent")
def test_the_crowdsec_recipe_on_recorded_messages(nft):
    token = nft.start().token()
    recorded = [(PAYLOADS / "crowdsec" / f"stream-{name}.json").read_bytes() for name in ("new", "empty")]
    with crowdsec(*recorded) as (url, queries):
        script = recipe("detectors", "follow crowdsec", nft.url, token, **{"http://127.0.0.1:8080": url})
        with running(nft, f"export AGENTSVC_URL={nft.url} AGENTSVC_INTERVAL=0.05\n{script}"):
            eventually(lambda: len(queries) > 2)
    assert held(nft) == {"1.2.3.4"}
    assert 14_300 < seconds_left(nft) < 14_396


def test_fastnetmon_cuts_off_a_sender_and_a_victim_only_if_told_to(nft, tmp_path):
    paths = {"/etc/agentsvc/fastnetmon.headers": header_file(nft.start(protected=[B]), destinations=[SERVER])}
    settings = recipe("detectors", "BLACKHOLE", nft.url, "", **paths)

    def notify(address, direction, action, blackhole="no"):
        (tmp_path / "conf").write_text(settings.replace("=no", f"={blackhole}"))
        command = [ROOT / "examples" / "fastnetmon" / "notify.sh", address, direction, "250000", action]
        environment = os.environ | {"AGENTSVC_FASTNETMON": str(tmp_path / "conf")}
        with subprocess.Popen(command, stdin=subprocess.PIPE, env=environment) as process:
            process.stdin.write(b"report\n" * 50_000 * (action == "ban"))  # it breaks if this is not read
        return process.returncode, nft.wire.passes(Packet(A, SERVER), Packet(SERVER, A, enters="inside"))

    assert notify(SERVER, "incoming", "ban") == (0, [True, True])
    assert notify(SERVER, "incoming", "ban", "yes") == (0, [False, True])
    assert notify(SERVER, "incoming", "unban") == (0, [True, True])
    assert notify(SERVER, "outgoing", "ban") == (0, [True, False])
    assert notify(SERVER, "outgoing", "unban") == (0, [True, True])
    for address, direction in ((B, "outgoing"), (A, "incoming"), ('1"', "outgoing"), (A, "sideways")):
        assert notify(address, direction, "ban", "yes") == (1, [True, True])
    assert held(nft) == set()


def test_the_closed_loop_example(root, tmp_path):
    command = [sys.executable, ROOT / "examples" / "closed_loop" / "run.py", "--json"]
    figures = json.loads(subprocess.check_output(command, cwd=tmp_path, timeout=120))
    story = " ".join(text for _, text in figures["timeline"])
    assert story.count("dry run") == 3
    assert "decision: deny 198.18.1.66 " in story
    assert story.endswith("198.18.1.66 can reach the server again")
    assert figures["packets_after_reply"] == 0 < figures["good_client_mbps"]["blocked"]
    assert figures["decision_to_last_packet_ms"] < figures["decision_to_reply_ms"]
    assert "good client" in (tmp_path / "closed-loop.svg").read_text()
