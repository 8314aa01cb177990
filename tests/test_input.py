"""Reading policies and inventories: what they mean, and what is said when they are wrong."""

import json
import random

import pytest

from agentsvc_drivers.inventory import read_inventory
from agentsvc_policies import address_text, addresses, documents, long_lists, ranges
from agentsvc_policies.addresses import Masked
from agentsvc_policies.errors import InputError
from agentsvc_policies.linux import keys
from agentsvc_policies.linux.lines import Site
from agentsvc_policies.linux.nftables import Nftables
from agentsvc_policies.parsing import check_document, parse_policy

CLEAN = """name: p
ttl: 15m
rules:
  - action: deny
    source: [192.0.2.1, '2001:db8::a']
    service: tcp/22
"""


def read(text):
    raw = text if isinstance(text, bytes) else text.encode()
    with documents.located_in(raw):
        return parse_policy(check_document(documents.load(raw)))


def rule(fields, action="deny"):
    return f"rules:\n- {{action: permit, service: gre}}\n- {{action: {action}, {fields}}}\n"


@pytest.mark.parametrize(
    "variant",
    [
        b"\xef\xbb\xbf" + CLEAN.replace("\n", "\r\n").encode(),
        CLEAN.encode("utf-16"),
        CLEAN.upper().replace("NAME: P", "Name: p").replace("15M", "900S"),
        CLEAN + "---\n",
        "# A title\n---\n\n" + CLEAN.replace("\n", "  \n\n"),
        CLEAN.replace("192.0.2.1", "' ::ffff:192.0.2.1 '")
        .replace("15m", "900")
        .replace("::a", ":0:0::A/128"),
        json.dumps(
            {
                "name": "p",
                "ttl": 900,
                "rules": [{"action": "deny", "source": ["192.0.2.1/32", "2001:db8::a"], "service": "tcp/22"}],
            },
            indent="\t",
        ).encode("utf-8-sig"),
    ],
)
def test_files_as_people_save_them(variant):
    assert read(variant) == read(CLEAN)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (rule("source: 010.0.0.1"), "line 3: rules[1].source: '010.0.0.1' has a leading zero"),
        (rule("source: [192.0.2.1, 192.0.2.256]"), "rules[1].source[1]: '192.0.2.256' is not an IP address"),
        (rule("source: 192.0.2.0/33"), "needs a prefix length from 0 to 32"),
        (rule("source: 192.0.2.0/0.0.0.255"), "has a wildcard mask"),
        (rule("source: 192.0.2.9-192.0.2.1"), "must run from low to high"),
        (rule("source: '192.0.2.1, 192.0.2.2'"), "write a list"),
        (rule("source: web-servers"), "'web-servers' is neither an IP address nor the name of a network"),
        (rule("source: []"), "rules[1].source: must not be an empty list"),
        (rule("source: "), "rules[1].source: has no value"),
        (rule("source: [192.0.2.1, null]"), "rules[1].source[1]: has no value"),
        (rule("source: ''"), "'' is not an IP address"),
        (rule("sorce: 192.0.2.1"), "line 3: rules[1].sorce: unknown key"),
        (rule("source: 192.0.2.1, Source: 192.0.2.2"), "rules[1].Source: unknown key"),
        (rule("source: 192.0.2.1, source: 192.0.2.2"), "line 3: rules[1]: the key 'source' appears twice"),
        ('{"rules": [], "rules": []}', "the key 'rules' appears twice"),
        (rule("source: ! 192.0.2.1"), "starts a YAML tag"),
        (rule("comment: x"), "must say `source: any`"),
        (
            rule("source: any"),
            "rules[1]: this denies everything that is left, so the policy must state its direction",
        ),
        (rule("destination: 0.0.0.0/0"), "must state its direction"),
        (rule("source: 192.0.2.1, destination: '2001:db8::1'"), "different IP families"),
        (rule("source: 192.0.2.1, service: icmpv6"), "different IP families"),
        (
            rule("source: 192.0.2.1, source_except: 192.0.2.0/24"),
            "source_except: this leaves no source address",
        ),
        (rule("service: 22"), "'22' is not a service"),
        (rule("service: tcp/22:22"), "'22:22' is not a port"),
        (rule("service: tcp/65536"), "is not a port"),
        (rule("service: gre/1"), "gre has no ports"),
        (rule("service: proto/0"), "not the number of a protocol"),
        (rule("service: udp, established: true"), "only TCP can be established"),
        (rule("source: any, established: no"), "established: false could mean"),
        (rule("service: icmp, source_port: 1"), "only TCP, UDP and SCTP have ports"),
        (rule("state: open"), "'open' is not one of"),
        (rule("source: any", "drop"), "rules[1].action: 'drop' is not one of permit, deny, reject, limit"),
        (rule("source: any", "limit"), "rate: is required with action limit"),
        (rule("source: any, rate: 1MB/s", "limit"), "not a rate in bits a second"),
        (rule("source: any, rate: 1MBps", "limit"), "not a rate in bits a second"),
        (rule("service: gre, rate: 1Mbps"), "rate: needs action limit"),
        ("ttl: 0\n" + rule("service: gre"), "line 1: ttl: '0' is not a duration"),
        ("priority: 1001\n" + rule("service: gre"), "line 1: priority: must be less than or equal to 1000"),
        ("name: a;b\n" + rule("service: gre"), "line 1: name: 'a;b' must be"),
        ("networks: {any: 192.0.2.1}\n" + rule("service: gre"), "networks.any: this name could be taken"),
        ("networks:\n  web: 1.2.3\n" + rule("source: web"), "line 2: networks.web: '1.2.3' is not"),
        ("rules: []", "rules: must not be an empty list"),
        ("name: p", "rules: is required"),
        ("- deny", "must be a mapping"),
        ("My policy\nrules: []\n", "line 2: not valid JSON or YAML"),
        (rule("service: gre") + "---\n" + rule("service: gre"), "a second document"),
        (b"description: caf\xe9\n", "line 1: not UTF-8 text"),
        ("ttl: 1M\n" + rule("service: gre"), "minutes or months"),
        ("rules:\n- action: deny\n  source: 2001:db8::\n", "quote a value that ends in a colon"),
        ("[" * 100_000, "nesting"),
        ("a: " + "[" * 30 + "]" * 30, "nested deeper than 20 levels"),
        (
            "a0: &a0 [x, x]\n" + "".join(f"a{n}: &a{n} [*a{n - 1}, *a{n - 1}]\n" for n in range(1, 40)),
            "aliases expand",
        ),
    ],
    ids=lambda value: str(value)[-40:],
)
def test_a_bad_policy_names_the_place_and_the_cause(text, message):
    with pytest.raises(InputError) as caught:
        read(text)
    assert message in str(caught.value)


@pytest.mark.parametrize(
    ("bad", "cause"), [("nope", "source: 'nope'"), ("2001:db8::1", "different IP families")]
)
def test_a_fault_in_a_long_list_is_pinned_on_its_own_rule(bad, cause):
    rules = [{"action": "deny", "source": f"192.0.2.{n}", "destination": "203.0.113.1"} for n in range(9)]
    rules[6]["source"] = bad
    with pytest.raises(InputError, match=rf"line 3[35]: rules\[6\].*{cause}"):
        read(json.dumps({"rules": rules}, indent=1))


def test_joining_neighbours_loses_none():
    rules = [{"action": "deny", "service": service, "source_port": 53} for service in ("any", "sctp")]
    found = read(json.dumps({"rules": rules})).rules
    assert {service.protocol for each in found for service in each.match.services} == {6, 17, 132}


@pytest.mark.parametrize("seed", range(6))
def test_a_long_list_is_read_and_cut_into_prefixes_as_short_ones_are(seed, monkeypatch):
    chance = random.Random(seed)

    def entry():
        length = chance.choice((32, 32, 32, 31, 29, 24, 17, chance.randint(11, 32)))
        start = (
            chance.choice((0, 240 << 24, 255 << 24)) + chance.randrange(1 << 24) >> 32 - length << 32 - length
        )
        plain = f"{addresses.text(4, start)}{f'/{length}' * (length < 32)}"
        odd = ("2001:db8::/32", " 10.0.0.1", "10.0.0.9/24", "::ffff:1.2.3.4", "9.0.0.3-9.0.7.9", "10.0.0.0/8")
        return chance.choice(odd) if chance.random() < seed / 2000 else plain

    def elements():
        policy = read(json.dumps({"name": "p", "rules": [{"action": "deny", "source": items}]}))
        dialect = Nftables(Site(), 4)
        found = keys.elements(policy.rules[0].match, keys.shape_of(policy.rules[0].match, dialect), dialect)
        return policy, {key: sorted(texts) for key, texts in found.items()}

    items = ["0.0.0.0", "255.255.255.255", *(entry() for _ in range(3000))]
    monkeypatch.setattr(long_lists, "_STEP", 300)
    quickly = elements()
    for module in (address_text, keys):
        monkeypatch.setattr(module, "LONG_LIST", 10**9)
    assert quickly == elements()


def test_host_bits_are_cleared_with_a_note():
    policy = read("rules: [{action: deny, source: 192.0.2.77/24}]")
    assert policy.rules == read("rules: [{action: deny, source: 192.0.2.0/255.255.255.0}]").rules
    assert policy.notes == ("192.0.2.77/24 has host bits; read as 192.0.2.0/24",)


@pytest.mark.parametrize(
    ("fields", "is_block"),
    [
        ("source: 192.0.2.1", True),
        ("source: any, destination: 192.0.2.1", True),
        ("service: tcp/23", False),
        ("source: 0.0.0.0/0, source_except: 192.0.2.1", False),
    ],
)
def test_what_counts_as_a_block(fields, is_block):
    assert read(f"rules: [{{action: deny, {fields}}}]").is_block is is_block


def test_address_arithmetic_agrees_with_plain_sets():
    dice = random.Random(1)

    def part():
        if dice.random() < 0.4:
            mask = 0xFFFFFFC0 | dice.randrange(64)
            return Masked(dice.randrange(64) & mask, mask)
        return ranges.merge(tuple(sorted(dice.sample(range(65), 2))) for _ in range(dice.randint(1, 3)))

    def members(parts):
        return [
            n
            for p in parts
            for n in range(64)
            if (n & p.mask == p.value if isinstance(p, Masked) else n in ranges.values(p))
        ]

    for _ in range(500):
        a, b = [part(), part()], [part(), part()]
        assert set(members(addresses.subtract(4, a, b))) == set(members(a)) - set(members(b))
        assert sorted(members(addresses.disjoint(4, a))) == sorted(set(members(a)))
        assert addresses.overlap(4, a[0], b[0]) == bool(set(members(a[:1])) & set(members(b[:1])))


DEVICE = "devices:\n  fw:\n    platform: linux_nftables\n    host: 192.0.2.1\n"


def inventory(tmp_path, text):
    (tmp_path / "inventory.yaml").write_text(text)
    return read_inventory(tmp_path / "inventory.yaml")


def test_an_inventory_takes_values_from_the_environment_and_keeps_text_as_text(tmp_path, monkeypatch):
    monkeypatch.setenv("SECRET", "a: b # ${c}")
    monkeypatch.setenv("PORT", "2222")
    text = (
        DEVICE
        + "    password: ${SECRET}\n    port: ${PORT}\n    username: no\n"
        + "    known_hosts: $${x}\n    SUDO: Yes\n"
    )
    device = inventory(tmp_path, text).devices["fw"]
    assert (device.password.get_secret_value(), device.port, device.username) == ("a: b # ${c}", 2222, "no")
    assert (device.known_hosts, device.sudo) == (tmp_path / "${x}", True)
    assert "a: b" not in repr(device)


@pytest.mark.parametrize(
    ("text", "message"),
    [
        (
            DEVICE + "    password: ${UNSET_HERE}\n",
            "line 5: devices.fw.password: the environment variable UNSET_HERE is not set",
        ),
        (DEVICE + "    pasword: hunter2\n", "line 5: devices.fw.pasword: unknown key"),
        (DEVICE + "    password: [hunter2]\n", "line 5: devices.fw.password: must be a valid string"),
        (DEVICE + "    port: 0\n", "line 5: devices.fw.port: "),
        (DEVICE + "    transport: pigeon\n", "devices.fw.transport: 'pigeon' is not one of ssh"),
        (DEVICE + "    ssh_key: nowhere\n", "line 5: devices.fw.ssh_key: cannot read"),
        (
            DEVICE + "    interfaces: {outside: ['eth0; reboot']}\n",
            "interfaces.outside[0]: 'eth0; reboot' is not an interface",
        ),
        (DEVICE + "    probes: {target: -x}\n", "probes.target: '-x' is neither"),
        (
            DEVICE + DEVICE[9:].replace("fw", "twin") + "    port: 22\n",
            "line 7: devices.twin.host: this is the same device as fw",
        ),
        (DEVICE.replace("linux_nftables", "pf"), "line 3: devices.fw.platform: 'pf' is not one of"),
        (DEVICE.replace("    host: 192.0.2.1\n", ""), "line 2: devices.fw.host: is required"),
        ("protected: [192.0.2.1, x]\n" + DEVICE, "line 1: protected[1]: "),
    ],
    ids=lambda value: value[-30:],
)
def test_a_bad_inventory_names_the_place_and_the_cause(tmp_path, text, message):
    with pytest.raises(InputError) as caught:
        inventory(tmp_path, text)
    assert message in str(caught.value)
    assert "hunter2" not in str(caught.value)
