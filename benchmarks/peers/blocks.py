"""The rows about single blocks on Linux."""

import os
import subprocess
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from statistics import median

from peers.figures import Figure, compare, limit
from peers.linux_tools import Fail2ban, Kernel, Netmiko, Ssh
from peers.rig import AGENTSVC, OURS, SECOND, THEIRS, WAIT, Client, denying, rig_for
from peers.trial import Trial, expect, timed

_CLIENTS = 50
_TUNED = "netmiko, told the prompt"


def one_block(trial: Trial) -> Iterator[Figure]:
    rounds, work = 300, "One block, 65,000 in place"
    crowd, fresh = trial.crowd(65_000, 5 * rounds)
    with rig_for(trial, OURS, THEIRS) as rig:
        client, kernel, ssh, netmiko = Client(rig.serve(OURS)), Kernel(rig), Ssh(rig), Netmiko(rig)
        fail2ban = Fail2ban(rig, kernel)
        client.apply(denying("crowd", crowd))
        kernel.load(crowd)
        fail2ban.preload(crowd)
        add = map(kernel.add_command, fresh)
        samples = trial.alternate(
            lambda n: client.apply(denying(f"block-{n}", [next(fresh)])).named(OURS),
            lambda _: {"ssh": timed(ssh.run, next(add))},
            lambda _: {"netmiko": timed(netmiko.run, next(add), False)},
            lambda _: {_TUNED: timed(netmiko.run, next(add), True)},
            lambda _: {"fail2ban": timed(fail2ban.ban, [next(fresh)])},
            rounds=rounds,
            seconds=2.5,
        )
        targets = {"ssh": 2, "netmiko": 15, _TUNED: 15, "fail2ban": 15}
        added = sum(len(samples[peer]) for peer in targets)
        expect(kernel.count() == 2 * len(crowd) + added, "a peer's block is missing")
    for peer, target in targets.items():
        yield compare(work, samples, OURS, peer, "faster", target)
    times = sorted(samples[OURS])
    p99 = times[(len(times) * 99 - 1) // 100]
    yield Figure(f"{work}, p99", p99, "its median", median(times), "within", 3, runs=[len(times)])


def among_addresses(trial: Trial) -> Iterator[Figure]:
    return _crowded(trial, 1_000_000, "addresses")


def among_policies(trial: Trial) -> Iterator[Figure]:
    return _crowded(trial, 100_000, "policies")


def _crowded(trial: Trial, count: int, kind: str) -> Iterator[Figure]:
    """The empty device has a service of its own, which the crowd cannot slow.

    It does hold 200 addresses, or each block would pay for making its sets, and be easy to match.
    """
    rounds = 100
    crowd, fresh = trial.crowd(count, 2 * rounds)

    def block_and_lift(client: Client, target: str, names: tuple[str, str], number: int) -> dict[str, float]:
        blocked = client.apply(denying(f"block-{number}", [next(fresh)], target=target))
        return blocked.named(names[0]) | client.withdraw(f"block-{number}").named(names[1])

    ours, empty = ("block", "removal"), ("a block on an empty device", "a removal on an empty device")
    with rig_for(trial, OURS, SECOND) as rig:
        full, other = Client(rig.serve(OURS)), Client(rig.serve(SECOND))
        other.apply(denying("few", crowd[:200], target=SECOND))
        if kind == "addresses":
            full.apply(denying("crowd", crowd))
        else:
            for start in range(0, len(crowd), 1000):
                full.call("POST", f"/blocks{WAIT}", {"addresses": crowd[start : start + 1000]})
        samples = trial.alternate(
            partial(block_and_lift, full, OURS, ours),
            partial(block_and_lift, other, SECOND, empty),
            rounds=rounds,
            seconds=3,
        )
    for own, against in zip(ours, empty, strict=True):
        yield compare(f"One {own}, {count:,} {kind} in place", samples, own, against, "within", 1.5)


def burst(trial: Trial) -> Iterator[Figure]:
    """fail2ban gets all of its addresses in one call. Our earlier rounds stay in place."""
    rounds, count = 5, trial.size(1000)
    drawn = trial.addresses(rounds * count)
    with rig_for(trial, OURS, THEIRS) as rig, ThreadPoolExecutor(_CLIENTS) as pool:
        service, kernel = rig.serve(OURS), Kernel(rig)
        fail2ban, clients = Fail2ban(rig, kernel), [Client(service) for _ in range(_CLIENTS)]
        clients[0].apply(denying("first", ["192.0.2.1"]))

        def post(number: int, index: int) -> None:
            for place in range(number * count + index, (number + 1) * count, _CLIENTS):
                clients[index].apply(denying(f"block-{place}", [drawn[place]]))

        def ours(number: int) -> dict[str, float]:
            list(pool.map(lambda client: client.call("GET", "/healthz"), clients))
            return {OURS: timed(lambda: list(pool.map(partial(post, number), range(_CLIENTS))))}

        def theirs(number: int) -> dict[str, float]:
            seconds = timed(fail2ban.ban, drawn[number * count : (number + 1) * count])
            expect(kernel.count() == count, "a ban is missing")
            fail2ban.unban_all()
            return {"fail2ban": seconds}

        samples = trial.alternate(ours, theirs, rounds=rounds, seconds=5)
    yield compare("1,000 POSTs from 50 clients", samples, OURS, "fail2ban", "faster", 10)


def commands(trial: Trial) -> Iterator[Figure]:
    rounds = 15
    fresh = iter(trial.addresses(rounds))
    with rig_for(trial, OURS) as rig:
        service = rig.serve(OURS)
        environment = os.environ | {"AGENTSVC_URL": service.url, "AGENTSVC_TOKEN": service.token}

        def run(*words: str) -> None:
            subprocess.run([AGENTSVC, *words], env=environment, check=True, capture_output=True)

        samples = trial.alternate(
            lambda _: {"--help": timed(run, "--help")},
            lambda _: {"block": timed(run, "block", next(fresh))},
            rounds=rounds,
            seconds=5,
        )
    for name, most in (("--help", 0.15), ("block", 0.3)):
        yield limit(
            f"agentsvc {name}, {most * 1000:.0f} ms", median(samples[name]), most, runs=len(samples[name])
        )
