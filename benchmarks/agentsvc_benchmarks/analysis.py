"""Times `check` and `compile --optimize` as whole commands, on public and generated rule sets.

python -m agentsvc_benchmarks.analysis DATA [check|optimize]
"""

import json
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from random import Random
from typing import Any

import yaml

from agentsvc_policies.analysis.optimiser import optimise
from agentsvc_policies.importing.cisco_config import read_configuration
from agentsvc_policies.importing.formats import Choices, import_policy
from agentsvc_policies.ios.compiler import count
from agentsvc_policies.parsing import check_document, parse_policy

Rules = list[dict[str, Any]]
_ACTIONS = ("permit", "deny")


def public_sets(data: Path) -> Iterator[tuple[str, Rules]]:
    """ClassBench has no actions. Random ones are the hard case: with one action, nothing conflicts."""
    for path in sorted([*(data / "classbench").iterdir(), *(data / "blocklists").iterdir()]):
        random, rules = Random(1), import_policy(path.read_bytes(), "set", Choices())[0]["rules"]
        yield (
            path.name,
            [rule | {"action": random.choice(_ACTIONS)} for rule in rules] if rules[1:] else rules,
        )


def generated_sets() -> Iterator[tuple[str, Rules]]:
    random = Random(1)

    def prefix(*lengths: int) -> str:
        free = 32 - random.choice(lengths)
        return ".".join(map(str, (random.getrandbits(32) >> free << free).to_bytes(4))) + f"/{32 - free}"

    def five_tuple() -> dict[str, Any]:
        port = random.randrange(60_000)
        ports = random.choice([port, random.choice([22, 80, 443]), f"{port}-{port + random.randrange(5000)}"])
        return {
            "action": random.choice(_ACTIONS),
            "source": prefix(0, 8, 16, 24, 24, 32),
            "destination": prefix(0, 8, 16, 24, 32, 32),
            "service": f"{random.choice(['tcp', 'udp'])}/{ports}",
        } | ({"source_port": f"{port}-65535"} if random.random() < 0.3 else {})

    for size in (1000, 10_000):
        yield f"{size} random five-tuples", [five_tuple() for _ in range(size)]
    hosts, rest = [prefix(32)[:-3] for _ in range(65_000)], {"action": "permit", "source": "any"}
    yield "65000 hosts, one rule", [{"action": "deny", "source": hosts}, rest]
    yield "65000 hosts, a rule each", [*({"action": "deny", "source": host} for host in hosts), rest]
    yield "65000 hosts, all redundant", [*({"action": "permit", "source": host} for host in hosts), rest]


def timed(rules: Rules, *command: str) -> tuple[str, Any]:
    """The command's time and peak memory, and its JSON or its error."""
    with tempfile.NamedTemporaryFile("w", suffix=".yaml") as file, tempfile.TemporaryFile("w+") as output:
        yaml.dump({"direction": "inbound", "rules": rules}, file, Dumper=yaml.CSafeDumper)
        file.flush()
        start = time.perf_counter()
        arguments = [sys.executable, "-m", "agentsvc", *command, file.name, "--json"]
        _, _, usage = os.wait4(subprocess.Popen(arguments, stdout=output, stderr=output).pid, 0)
        cost = f"{time.perf_counter() - start:5.1f} s {usage.ru_maxrss >> 10:4} MB"
        output.seek(0)
        text = output.read()
    return cost, json.loads(text) if text.startswith("{") else text.strip()


def stanford_savings(data: Path) -> str:
    before = after = 0
    for path in (data / "cisco" / "stanford").iterdir():
        for name, _ in read_configuration(path.read_text()).lists:
            document = import_policy(path.read_bytes(), "set", Choices(name=name))[0]
            policy = parse_policy(check_document(document))
            before, after = before + count(policy), after + count(optimise(policy))
    return f"{before:,} to {after:,}"


def main(data: Path, job: str = "check") -> None:
    for name, rules in (*public_sets(data), *(generated_sets() if job == "check" else ())):
        if job == "check":
            cost, body = timed(rules, "check")
            result = body if isinstance(body, str) else f"{len(body['findings']):,} findings"
        else:
            cost, body = timed(rules, "compile", "--optimize", "--platform", "cisco_ios")
            result = body if isinstance(body, str) else re.findall(r"\S+ to \S+", body["notes"][-1])[0]
        print(f"{name:28} {cost}  {result}", flush=True)
    if job != "check":
        print("Stanford, every list:", stanford_savings(data))


if __name__ == "__main__":
    main(Path(sys.argv[1]), *sys.argv[2:])
