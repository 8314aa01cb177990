"""Hostile text, generated requests and mutated files."""

import json
import random
import re
import subprocess
import sys
from contextlib import suppress

import pytest

from agentsvc.drafts import draft
from agentsvc_drivers.device import Device
from agentsvc_drivers.inventory import read_inventory
from agentsvc_drivers.platforms import PLATFORMS
from agentsvc_policies import documents
from agentsvc_policies.errors import InputError
from agentsvc_policies.ios import output
from tests.conftest import ROOT, TOKEN, refusal
from tests.test_cli import EXAMPLES, POLICIES
from tests.wire import Packet

A, SERVER = "192.0.2.7", "203.0.113.10"
HOSTILE = [
    '"',
    "'",
    "\n",
    "\r\n",
    ";",
    "$(reboot)",
    "`id`",
    "?",
    "\\",
    "\x00",
    "\x03",
    "\x1a",
    "\x1b[2J",
    "\ud800",
    "\u2028",
    " ",
]


def test_hostile_text_is_refused_in_a_name_and_reaches_no_device_from_a_comment(site):
    api, rule = site.start().api, {"action": "deny", "source": A}
    for text in HOSTILE:
        for name in (f"a{text}b", f"a{text}"):
            for call in (
                lambda n: api.apply({"name": n, "rules": [rule]}),
                lambda n: api.apply({"networks": {n: A}, "rules": [rule]}),
                lambda n: api.block([A], {"tag": n}),
                lambda n: api.put_network(n.replace("\ud800", "%"), [A]),
                lambda n: api.block([A], {n: n}),
                lambda n: site.client(n),
            ):
                assert refusal(call, name)[:3] in ("404", "422"), name
    text, name = (
        "CANARY".join(HOSTILE).replace("\ud800", "") + "\nEND\nflush ruleset\nend\nreload\n",
        "a@b+c:d._-" * 20,
    )
    rules = [{"action": "permit", "service": "tcp/1", "comment": text}, rule | {"comment": text, "log": True}]
    policy = {"name": name, "description": text, "rules": rules}
    [planned] = api.apply(policy, dry_run=True)["deployment"]["devices"]
    assert planned["commands"] and "CANARY" not in str(planned)
    assert api.apply(policy)["deployment"]["status"] == "enforced"
    assert api.get(f"/policies/{name}")["document"] == policy
    assert site.wire.passes(Packet(A, SERVER), Packet(A, SERVER, port=1)) == [False, True]


def test_schemathesis_finds_no_server_error_and_no_reply_outside_the_spec(nft, tmp_path, full):
    nft.enforce({"action": "deny", "source": A}, name="known")
    nft.api.put_network("known", [A])
    (tmp_path / "schemathesis.toml").write_text(
        'parameters = {"query.wait" = 1}\n'
        'checks.not_a_server_error.expected-statuses = ["2xx", "3xx", "4xx", "502"]\n'  # 502: rolled back
        "[[operations]]\ninclude-path-regex = '^/devices/.*/(trace|rules|probe|resume)'\n"
        f'parameters = {{"path.name" = "{nft.name}"}}\n'
    )
    checks = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"
    options = (
        f"--checks {checks} --max-examples {300 if full else 8} --seed 1 --exclude-path /events --no-color"
    )
    phases = "examples,coverage,fuzzing,stateful" if full else "examples,fuzzing"
    command = [sys.executable, "-m", "schemathesis.cli", "run", f"{nft.url}/openapi.json", "--phases", phases]
    command += [*options.split(), "--header", f"Authorization: Bearer {TOKEN}"]
    done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True, timeout=1500)
    print(done.stdout[-6000:], done.stderr)
    assert done.returncode == 0
    assert int(re.search(r"(\d+) generated", done.stdout)[1]) > 100


TOKENS = [*HOSTILE, ": ", "- ", "&a ", "<<: ", "!!binary ", "9" * 30, "\ufeff", "\u0663", "\u00b2", "\t"]
TOKENS += r"[ ] { } : , *a null any / /0 :: - 1e999 -1 \ud800 # ${ % .nan 0x10".split()  # noqa: SIM905


def mutations(raw, count):
    chance = random.Random(3)
    for _ in range(count):
        data = raw
        for _ in range(chance.randint(1, 3)):
            start = chance.randrange(len(data) + 1)
            stop, other = start + chance.choice((0, 0, 1, 2, 8)), chance.randrange(len(data) + 1)
            pieces = (
                chance.choice(TOKENS).encode(errors="surrogatepass"),
                b"",
                chance.randbytes(1),
                data[other : other + 20],
            )
            data = data[:start] + chance.choice((pieces[0], *pieces)) + data[stop:]
        yield data


@pytest.mark.parametrize("path", POLICIES, ids=lambda path: path.stem)
def test_a_mutated_policy_compiles_or_gets_an_input_error(path, full):
    device, read = Device(platform="cisco_ios", interfaces={"outside": "e0", "inside": "e1"}), 0
    for raw in (
        re.sub(rb"#.*", b"", path.read_bytes()),
        json.dumps(documents.load(path.read_bytes())).encode(),
    ):
        for data in mutations(raw, 20_000 if full else 500):
            with suppress(InputError), documents.located_in(data):
                policy, read = draft(documents.load(data)).policy, read + 1
                for platform in reversed(PLATFORMS.values()):
                    platform.compile(policy, device)
    assert read > 10


def test_a_mutated_inventory_is_read_or_gets_an_input_error(tmp_path, full):
    raw, read = (
        re.sub(
            rb"#.*|\$|.*ssh_key: [^}\n]*\n|, ssh_key: [^}]*", b"", (EXAMPLES / "inventory.yaml").read_bytes()
        ),
        0,
    )
    for data in mutations(re.sub(rb"{([A-Z_]+)}", rb"\1", raw), 20_000 if full else 500):
        (tmp_path / "i").write_bytes(data)
        with suppress(InputError):
            read += bool(read_inventory(tmp_path / "i"))
    assert read > 10


def test_mutated_router_output_is_parsed_without_a_crash(full):
    if not (recordings := sorted((ROOT.parent / "shared" / "data" / "ios").glob("show_*"))):
        pytest.skip("../shared/data is absent")
    found = 0
    for data in (
        data for path in recordings for data in mutations(path.read_bytes()[:2000], 2000 if full else 40)
    ):
        text = data.decode(errors="replace")
        found += (
            len(output.parse_lists(text)) + len(output.parse_bindings(text)) + bool(output.parse_cpu(text))
        )
    assert found > 100


def spread(count):
    return [
        f"2001:db8:{n >> 16:x}:{n & 65535:x}::1-2001:db8:{n >> 16:x}:{n & 65535:x}:efff::"
        for n in range(count)
    ]


@pytest.mark.parametrize(
    ("document", "message"),
    [
        (
            {
                "rules": [
                    {"source_port": list(range(0, 600, 2)), "service": [f"tcp/{n}" for n in range(0, 600, 2)]}
                ]
            },
            "more than 65,536 pairs",
        ),
        (
            {
                "services": {"s": ["tcp/1"] * 50_000},
                "rules": [{"service": "s", "log": bool(n % 2)} for n in range(1000)],
            },
            "at most 1,000,000 services",
        ),
        (
            {
                "networks": {"n": [f"10.{n}.0.1/255.255.0.255" for n in range(64)]},
                "rules": [
                    {"source": "n", "destination": "n", "service": [f"tcp/{n}" for n in range(0, 600, 2)]}
                ],
            },
            "more than 1,000,000 matches",
        ),
        ({"rules": [{"source": spread(30_000)}]}, "more than 4,000,000 set elements"),
    ],
    ids=["ports", "services", "masks", "ranges"],
)
def test_a_short_policy_cannot_multiply_without_bound(document, message):
    rules = [rule | {"action": "deny"} for rule in document["rules"]]
    with pytest.raises(InputError, match=message):
        policy = draft(document | {"rules": rules}).policy
        PLATFORMS["linux_nftables"].compile(policy, Device(platform="linux_nftables"))
