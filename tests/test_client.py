"""The Python client, and the stream of events."""

import asyncio
import socket
import subprocess
import sys
from itertools import islice

import pytest
import requests

from agentsvc import feed, reports, server
from agentsvc.client import Client, ServiceError, Unreachable, shapes
from agentsvc.client.connection import open_session
from agentsvc.integrations.alerts import Outcome
from agentsvc.store.records import Batch, Event
from agentsvc.store.tables import changes
from tests.conftest import TOKEN, refusal
from tests.recipes import A, B, mock_server, passing, recipe


def test_the_recipe(nft, capsys):
    exec(recipe("client", "import Client", nft.start().url, nft.token()), {})
    assert capsys.readouterr().out.endswith("enforced scan\n")
    assert passing(nft, A, B) == [False, False]


def test_it_imports_nothing_heavy_and_its_types_are_the_apis():
    script = "import sys, agentsvc.cli, agentsvc.client; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", script], text=True).split()
    assert not {"pydantic", "asyncio", "yaml", "sqlalchemy", "rich"}.intersection(loaded)
    for shape, model in (
        (shapes.Reply, reports.Reply),
        (shapes.Deployment, reports.DeploymentReport),
        (shapes.DeviceResult, reports.DeviceResult),
        (shapes.Timing, reports.Timing),
        (shapes.Outcome, Outcome),
        (shapes.Event, feed.LogEntry),
    ):
        assert set(shape.__annotations__) == set(model.model_fields)


def test_a_change_whose_reply_is_lost_is_made_once(nft, monkeypatch):
    api, send, sent = Client(nft.start().url, TOKEN), requests.Session.send, []

    def lossy(session, request, **options):
        response = send(session, request, **options)
        if request.method != "GET":
            sent.append(request.path_url)
            if len(sent) % 2:
                raise requests.ConnectionError
        return response

    monkeypatch.setattr(requests.Session, "send", lossy)
    assert api.block(A, ttl="1m")["replies"][0]["version"] == 1
    assert api.unblock(A)["not_claimed"] == []
    reply = api.apply(f"rules: [{{action: deny, source: {B}}}]")
    assert [each["name"] for each in api.get("/policies")["policies"]] == [reply["policy"]]
    assert refusal(api.withdraw, reply["policy"], if_match=2).startswith("412")
    with pytest.raises(Unreachable):
        api.call("POST", "/tokens", json={"name": "once", "role": "viewer"})
    assert sent.count("/tokens") == 1


def problem(status):
    return (
        status,
        {"status": status, "detail": "busy", "errors": []},
        {"Content-Type": "application/problem+json"},
    )


@pytest.mark.parametrize(
    ("replies", "raised"),
    [
        ([(401, {"message": "log in"})], ServiceError),
        ([(302, {}, {"Location": "/blocks"})], ServiceError),  # it would come back as a GET
        ([(502, {"message": "no upstream"})] * 2, Unreachable),
        ([(504, b""), problem(503)], Unreachable),  # the first may have been made
    ],
)
def test_a_proxys_answer_never_passes_for_a_reply(replies, raised):
    left = list(replies)
    with mock_server(lambda _: left.pop(0)) as url, pytest.raises(ServiceError) as caught:
        Client(url, TOKEN, retries=1).block(A)
    assert (caught.type, left) == (raised, [])


def test_events_outlast_a_busy_service_and_skip_a_torn_frame():
    stream, positions = {"Content-Type": "text/event-stream"}, []
    frame = b'event: drift\ndata: {"number": 8}\nid: 8\n\n'
    replies = [(200, b"id: 7\n\n" + frame[:-1], stream), problem(429), problem(503), (200, frame, stream)]
    with mock_server(lambda http: positions.append(http.headers["Last-Event-ID"]) or replies.pop(0)) as url:
        assert next(Client(url, TOKEN, retries=0).events()) == {"number": 8}
    assert positions == [None, "7", "7", "7"]


def test_it_sends_its_own_token_and_shows_no_secret(tmp_path, monkeypatch):
    (tmp_path / "netrc").write_text("default login me password secret\n")
    monkeypatch.setenv("NETRC", str(tmp_path / "netrc"))
    session = open_session("https://127.0.0.1", "Authorization", "Bearer mine")
    request = session.prepare_request(requests.Request("GET", "https://127.0.0.1/policies"))
    assert request.headers["Authorization"] == "Bearer mine"
    for url, token in (("http://me:secret@127.0.0.1", TOKEN), ("http://127.0.0.1", "secret\n\u201d")):
        with pytest.raises(ServiceError) as caught:
            Client(url, token)
        assert "secret" not in str(caught.value)


def test_it_waits_out_a_rate_limit_and_a_paused_device(nft):
    agent = nft.start().client("ids", retries=2, rate=1)
    nft.api.act_on(nft.name, "pause", duration="1m")
    for _ in range(11):
        [reply] = agent.block(A, wait=0)["replies"]
    with pytest.raises(TimeoutError):
        nft.api.wait(reply, timeout=0.05)
    nft.api.act_on(nft.name, "resume")
    assert nft.api.wait(reply)["status"] == "enforced"


def write(site, batch):
    """Into the log, on the service's own loop."""
    loop = next(iter(site.service._tasks._running)).get_loop()
    asyncio.run_coroutine_threadsafe(site.service.journal.commit(batch), loop).result()


def test_events_resume_across_a_restart_with_nothing_missed(nft, monkeypatch, caplog):
    events, port, listen = nft.start().api.events(patience=10), int(nft.url.split(":")[2]), server.listen
    start = events.position
    nft.api.block(A)
    assert next(events)["kind"] == "apply"
    monkeypatch.setattr(server, "listen", lambda host, _: listen(host, port))
    nft.start().api.unblock(A)
    assert "graceful shutdown" not in caplog.text
    write(nft, Batch(events=[Event("drift") for _ in range(450)]))
    logged = [row for row in nft.api.get("/audit", limit=1000)["entries"] if row["number"] > start + 1]
    assert list(islice(events, len(logged))) == logged[::-1]
    end = events.position
    with nft.api.events(after=0, kinds=["withdraw", "apply"]) as chosen:
        assert [event["kind"] for event in islice(chosen, 2)] == ["apply", "withdraw"]
    with nft.api.events(after=end + 50) as ahead:
        assert next(ahead)["kind"] == "gap"
    events.close()
    write(nft, Batch(statements=[changes.delete().where(changes.c.number < end)]))
    with nft.start().api.events(after=3) as behind:
        assert next(behind)["detail"] == {"after": 3, "before": end}
        assert next(behind)["number"] == end


def test_a_reader_that_stops_reading_holds_nobody_up_and_misses_nothing(nft):
    api, agent = nft.start().api, Client(nft.url, nft.token())
    with socket.socket() as stalled, agent.events(kinds=["apply", "token"]) as events:
        stalled.setsockopt(socket.SOL_SOCKET, socket.SO_RCVBUF, 1 << 16)
        stalled.connect(("127.0.0.1", int(nft.url.split(":")[2])))
        stalled.sendall(f"GET /events HTTP/1.0\r\nAuthorization: Bearer {TOKEN}\r\n\r\n".encode())
        lines = stalled.makefile("rb")
        next(line for line in lines if line.startswith(b"id:"))
        write(nft, Batch(events=[Event("drift", detail={"found": "x" * 10_000}) for _ in range(2000)]))
        nft.token("unseen")
        assert api.block(A)["replies"][0]["deployment"]["status"] == "enforced"
        assert next(events)["kind"] == "apply"
        kinds = list(islice((line for line in lines if line.startswith(b"event:")), 2002))
        assert kinds == [b"event: drift\n"] * 2000 + [b"event: token\n", b"event: apply\n"]
        lines.close()
        api.revoke("ids")
        assert refusal(next, events).startswith("401")
