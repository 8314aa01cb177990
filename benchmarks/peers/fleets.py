"""The rows about many devices, and about sharing a store."""

import os
import re
import signal
import time
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from statistics import median

from nornir.core import Nornir
from nornir.core.inventory import ConnectionOptions, Host, Hosts, Inventory
from nornir.core.plugins.connections import ConnectionPluginRegister
from nornir.plugins.runners import ThreadedRunner
from nornir_netmiko import netmiko_send_command

from agentsvc import client
from agentsvc_benchmarks.lab.postgres import Postgres
from agentsvc_drivers.transports import netmiko_login
from peers.figures import Figure, compare
from peers.rig import OURS, SECOND, THEIRS, Client, Rig, Service, denying, rig_for
from peers.trial import Samples, Trial, expect, timed

_DEVICES, _DEAD, _CLIENTS = 200, 20, 50
_WORKERS = (20, 200)  # Nornir's default, and one for each device
_GO_SILENT = (
    "nft 'add table ip cut; add chain ip cut c { type filter hook input priority -500; policy drop; }'"
)
_SETS = {
    "linux_nftables": (
        "nft 'add table ip peer; add set ip peer s { type ipv4_addr; }; add chain ip peer c"
        " { type filter hook prerouting priority -300; }; add rule ip peer c ip saddr @s drop'",
        "nft add element ip peer s {{ {} }}",
        "nft list set ip peer s",
    ),
    "linux_iptables": (
        "ipset create peer hash:ip; iptables -t raw -A PREROUTING -m set --match-set peer src -j DROP",
        "ipset add peer {}",
        "ipset list peer",
    ),
}


def fleet(trial: Trial) -> Iterator[Figure]:
    """Nornir runs before the service starts and after it has ended, so that its checks do not slow Nornir."""
    count, dead, rounds = (3, 1, 1) if trial.tiny else (_DEVICES, _DEAD, 20)
    names, fresh = [f"fw-{n}" for n in range(count + dead)], iter(trial.addresses(1000))
    samples: Samples = {name: [] for name in (OURS, "three", "slowest", "slowest beside dead")}

    def block(service: Service, wait: float = 60, target: str = "live") -> tuple[float, float]:
        """The client's time, and the service's own account of the slowest live device."""
        time.sleep(0 if trial.tiny else 0.23)  # so that the rounds meet every phase of the periodic checks
        with client.Client(service.url, service.token) as api:
            api.get("/healthz")
            address, started = next(fresh), time.perf_counter()
            results = api.apply(denying(address, [address], target=target), wait=wait)["deployment"][
                "devices"
            ]
        seconds, live = time.perf_counter() - started, [r for r in results if r["device"] in names[:count]]
        expect([r["status"] for r in live] == ["enforced"] * count, "a live device was left out")
        return seconds, max(r["timing_ms"]["total"] for r in live if r["timing_ms"]) / 1000

    with rig_for(trial, *names) as rig, Postgres() as postgres:
        for name in names[:count]:
            rig.settings[name]["groups"] = ["lab", "live"]
        nornir = _nornir(rig, names[:count], trial.platform, fresh)
        theirs = trial.alternate(*nornir, rounds=3, seconds=10)
        one = rig.serve(names[-1])
        least = _megabytes(one)
        _end(one)
        service = rig.serve(*names)
        block(service)
        for _ in range(rounds):
            for name, seconds in zip((OURS, "slowest"), block(service), strict=True):
                samples[name].append(seconds)
        memory, idle = _megabytes(service), _idle_percent(service, 0.1 if trial.tiny else 5)
        for name in names[count:]:
            rig.lab.sandbox.run(name, _GO_SILENT)
        samples["slowest beside dead"] = [block(service, 1, "lab")[1] for _ in range(rounds)]
        _end(service)
        for name, more in trial.alternate(*nornir, rounds=3, seconds=10).items():
            theirs[name] += more
        work, best = f"One block to {count} devices", min(theirs, key=lambda name: median(theirs[name]))
        for name in theirs:
            yield compare(work, samples | theirs, OURS, name, "faster", 5 if name == best else None)
        beside = f"The slowest of them, beside {dead} silent ones"
        yield compare(
            beside,
            samples | {"with none": samples["slowest"]},
            "slowest beside dead",
            "with none",
            "within",
            1.2,
        )
        each = (memory - least) / (len(names) - 1)
        yield Figure("Memory for each device", each, "the service with one", least, "within", None, "MB")
        yield Figure(
            f"The service's CPU at rest, {len(names)} devices", idle, "one core", 100, "within", None, "%"
        )
        options = f"--database={postgres.new_database()}", "--take-over"
        instances = [rig.serve(*names[:count], options=options) for _ in range(3)]
        _shared(instances[0])
        samples["three"] = [block(instances[n % 3])[0] for n in range(rounds + 1)][1:]
    yield compare(f"{work}, three instances", samples | theirs, "three", best, "faster", None)


def stores(trial: Trial) -> Iterator[Figure]:
    """Each store has a service and a device of its own."""
    names = "SQLite", "PostgreSQL", "PostgreSQL, driven by another instance"
    rounds, count = 200, trial.size(1000)
    crowd, fresh = trial.crowd(65_000, 3 * (rounds + 5 * count) + 3)
    with (
        rig_for(trial, OURS, SECOND, THEIRS) as rig,
        Postgres() as postgres,
        ThreadPoolExecutor(_CLIENTS) as pool,
    ):
        alone, shared = ([f"--database={postgres.new_database()}"] for _ in range(2))
        services = [rig.serve(OURS), rig.serve(SECOND, options=alone)]
        rig.serve(THEIRS, options=shared)
        rig.settings[THEIRS]["known_hosts"] = os.devnull  # so that this one cannot drive it
        services.append(rig.serve(THEIRS, options=shared))
        clients = [[Client(service) for _ in range(_CLIENTS)] for service in services]

        def send(side: int, through: int, addresses: Sequence[str]) -> float:
            policy = denying(addresses[0].replace("/", "-"), addresses, target=(OURS, SECOND, THEIRS)[side])
            return clients[side][through].apply(policy).seconds

        def one(side: int, _: int) -> dict[str, float]:
            time.sleep(0.005)
            return {names[side]: send(side, 0, [next(fresh)])}

        def burst(side: int, _: int) -> dict[str, float]:
            drawn = [next(fresh) for _ in range(count)]

            def post(index: int) -> None:
                for address in drawn[index::_CLIENTS]:
                    send(side, index, [address])

            return {names[side]: timed(lambda: list(pool.map(post, range(_CLIENTS))))}

        def long(side: int, _: int) -> dict[str, float]:
            seconds = send(side, 0, crowd)
            clients[side][0].withdraw(crowd[0].replace("/", "-"))
            return {names[side]: seconds}

        for side in range(3):
            one(side, 0)
        works = (
            ("One block", one, rounds),
            ("65,000 rules", long, 5),
            ("1,000 POSTs from 50 clients", burst, 5),
        )
        for work, measure, times in works:
            samples = trial.alternate(
                *(partial(measure, side) for side in range(3)), rounds=times, seconds=10
            )
            for name in names[1:]:
                yield compare(f"{work} on {name}", samples, name, names[0], "within", None)


def _nornir(
    rig: Rig, names: Sequence[str], platform: str, fresh: Iterator[str]
) -> list[Callable[[int], dict[str, float]]]:
    """Logged in already: as it comes, and tuned."""
    ConnectionPluginRegister.auto_register()
    options = {name: ConnectionOptions(extras=netmiko_login.options(rig.device(name))) for name in names}
    hosts = Hosts({n: Host(n, platform="linux", connection_options={"netmiko": options[n]}) for n in names})
    make, add, listing = _SETS[platform]

    def run(workers: int, command: str, prompt: str | None = r"# $") -> list[str]:
        nornir = Nornir(Inventory(hosts), runner=ThreadedRunner(workers))
        results = nornir.run(netmiko_send_command, command_string=command, expect_string=prompt)
        results.raise_on_error()
        expect(not any("rror" in each.result for each in results.values()), "Nornir's command failed")
        return [each.result for each in results.values()]

    def contender(workers: int, prompt: str | None, _: int) -> dict[str, float]:
        address = next(fresh)
        seconds = timed(run, workers, add.format(address), prompt)
        listed = run(workers, listing)
        expect(all(address in text for text in listed), "a block of Nornir's is missing")
        return {f"Nornir, {workers} workers{', told the prompt' * bool(prompt)}": seconds}

    rig.stack.callback(Nornir(Inventory(hosts), runner=ThreadedRunner(max(_WORKERS))).close_connections)
    for name in names:
        rig.lab.sandbox.run(name, make)
    run(min(_WORKERS), "true")
    return [partial(contender, min(_WORKERS), None), partial(contender, max(_WORKERS), r"# $")]


def _shared(service: Service) -> None:
    """Wait until the devices have stopped changing hands."""
    api, deadline, earlier = Client(service), time.monotonic() + 120, None
    while True:
        time.sleep(2)
        now = [(each["instance"], each["reachable"]) for each in api.call("GET", "/devices").body["devices"]]
        are_able = not any(each["cannot_reach"] for each in api.call("GET", "/instances").body["instances"])
        if are_able and now == earlier and all(reachable for _, reachable in now):
            return
        expect(time.monotonic() < deadline, "the instances did not settle")
        earlier = now


def _megabytes(service: Service) -> float:
    found = re.findall(r"VmRSS:\s+(\d+)", Path("/proc", str(service.pid), "status").read_text())
    return int(found[0]) * 1024 / 1e6


def _idle_percent(service: Service, seconds: float) -> float:
    def ticks() -> int:
        return sum(
            map(int, Path("/proc", str(service.pid), "stat").read_text().rpartition(")")[2].split()[11:13])
        )

    before = ticks()
    time.sleep(seconds)
    return 100 * (ticks() - before) / os.sysconf("SC_CLK_TCK") / seconds


def _end(service: Service) -> None:
    os.kill(service.pid, signal.SIGKILL)
