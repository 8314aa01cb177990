"""The rows about long lists: compiling them, loading them on Linux, and traffic through them."""

import json
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from agentsvc_benchmarks.lab.topology import LabDevice
from agentsvc_drivers.device import Device
from agentsvc_drivers.platforms import PLATFORMS
from agentsvc_policies.parsing import check_document, parse_policy
from peers import aerleon_route
from peers.figures import Figure, compare, limit
from peers.linux_tools import Kernel, Netmiko, Ssh
from peers.rig import OURS, SECOND, THEIRS, Answer, Client, Rig, denying, rig_for
from peers.trial import Trial, expect, timed

_AERLEON = "Aerleon and ssh"
_KERNEL = "the kernel's load and read-back"


class _Loads:
    """Ways to load a new list. Each takes it away again afterwards, off the clock."""

    def __init__(self, trial: Trial, rig: Rig, count: int) -> None:
        self._platform, self._draw = trial.platform, partial(trial.addresses, trial.size(count))
        self._client, self._kernel, self._ssh = Client(rig.serve(OURS)), Kernel(rig), Ssh(rig)

    def ours(self, name: str, each: bool, number: int) -> dict[str, float]:
        answer = self._client.apply(denying("list", self._draw(2 * number + each), each))
        self._client.withdraw("list")
        return answer.named(name)

    def aerleon(self, number: int) -> dict[str, float]:
        addresses = self._draw(2 * number)
        return self._checked(
            _AERLEON, timed(aerleon_route.deploy, self._platform, addresses, self._ssh), addresses
        )

    def netmiko(self, netmiko: Netmiko, number: int) -> dict[str, float]:
        addresses = self._draw(2 * number)
        return self._checked("netmiko", timed(netmiko.add_rules, addresses, self._kernel.is_nft), addresses)

    def _checked(self, name: str, seconds: float, addresses: list[str]) -> dict[str, float]:
        expect(self._kernel.count() == len(addresses), f"{name} did not load the list")
        self._kernel.wipe()
        return {name: seconds}


def thousand(trial: Trial) -> Iterator[Figure]:
    with rig_for(trial, OURS, THEIRS) as rig:
        loads = _Loads(trial, rig, 1000)
        contenders = partial(loads.ours, OURS, True), loads.aerleon, partial(loads.netmiko, Netmiko(rig))
        samples = trial.alternate(*contenders, rounds=11, seconds=3)
    yield compare("1,000 rules", samples, OURS, "netmiko", "faster", 100)
    yield compare("1,000 rules", samples, OURS, _AERLEON, "faster", 2)


def sixty_five_thousand(trial: Trial) -> Iterator[Figure]:
    forms = {"as one list": False, "as one rule each": True}
    with rig_for(trial, OURS, THEIRS) as rig:
        loads = _Loads(trial, rig, 65_000)
        ours = (partial(loads.ours, name, each) for name, each in forms.items())
        samples = trial.alternate(*ours, loads.aerleon, rounds=3, seconds=8)
    for name in forms:
        yield compare(f"65,000 rules, {name}", samples, name, _AERLEON, "faster", 2)


def million(trial: Trial) -> Iterator[Figure]:
    """Meanwhile the same service blocks an address on a second device, twenty times a second."""
    work, meanwhile = "1,000,000 addresses", list[Answer]()
    crowd, fresh = trial.crowd(1_000_000, 20_000)
    body = json.dumps(denying("crowd", crowd)).encode()  # now, or that would hold up the small blocks
    with rig_for(trial, OURS, SECOND, THEIRS) as rig, ThreadPoolExecutor(1) as pool:
        service, kernel = rig.serve(OURS, SECOND), Kernel(rig)
        client, small = Client(service), Client(service)
        small.apply(denying("first", [next(fresh)], target=SECOND))

        def ours(number: int) -> dict[str, float]:
            if number:
                client.withdraw("crowd")
            loading = pool.submit(client.apply, body)
            while not (meanwhile and loading.done()):
                time.sleep(0.05)
                meanwhile.append(small.apply(denying(f"b{len(meanwhile)}", [next(fresh)], target=SECOND)))
            return loading.result().named(OURS)

        def floor(_: int) -> dict[str, float]:
            kernel.wipe()
            return {_KERNEL: kernel.load(crowd)}

        samples = trial.alternate(ours, floor, rounds=3, seconds=10)
        megabytes = service.peak_megabytes()
    yield compare(work, samples, OURS, _KERNEL, "within", 1.5)
    yield limit(f"{work}, memory, 1 GB", megabytes, 1000, "MB")
    meanwhile.sort(key=lambda each: each.seconds)
    slowest = limit(
        f"{work}, slowest block elsewhere, 50 ms", meanwhile[-1].seconds, 0.05, runs=len(meanwhile)
    )
    slowest.notes = {
        "median": meanwhile[len(meanwhile) // 2].seconds,
        "over": [each.named(OURS) for each in meanwhile if each.seconds > 0.05],
    }
    yield slowest


def compiling(trial: Trial) -> Iterator[Figure]:
    """Aerleon spends most of its time on parsing, so it is timed both with that and without."""
    addresses, platform = trial.addresses(trial.size(65_000)), trial.platform
    policy = parse_policy(check_document(denying("list", addresses, each=True)), protected=False)
    device = Device.model_validate({"platform": platform, "interfaces": {"outside": "outside"}})
    peers = "Aerleon, with its parsing", "Aerleon, already parsed"

    def theirs(_: int) -> dict[str, float]:
        started = time.perf_counter()
        parsed = aerleon_route.parse(platform, addresses)
        rendering = timed(aerleon_route.render, platform, parsed)
        return {peers[0]: time.perf_counter() - started, peers[1]: rendering}

    samples = trial.alternate(
        lambda _: {OURS: timed(PLATFORMS[platform].compile, policy, device)}, theirs, rounds=3, seconds=6
    )
    for peer in peers:
        yield compare("Compile 65,000 rules", samples, OURS, peer, "faster", 10)


def traffic(trial: Trial) -> Iterator[Figure]:
    """iperf3 through our device, and through a like one that has no rules at all."""
    units, length = {"TCP throughput": "Gbit/s", "small packets": "k/s"}, "-n 100K" if trial.tiny else "-t 1"
    with rig_for(trial, OURS, THEIRS) as rig:
        Client(rig.serve(OURS)).apply(denying("list", trial.addresses(trial.size(65_000))))

        def through(device: LabDevice, suffix: str, _: int) -> dict[str, float]:
            command = f"iperf3 -J -c {device.address('inside')} {length}"
            tcp = json.loads(rig.lab.sandbox.run("outside", command))["end"]["sum_received"]
            udp = json.loads(rig.lab.sandbox.run("outside", f"{command} -u -b 0 -l 18"))["end"]["sum"]
            rates = (
                tcp["bits_per_second"] / 1e9,
                (udp["packets"] - udp["lost_packets"]) / udp["seconds"] / 1000,
            )
            return {name + suffix: rate for name, rate in zip(units, rates, strict=True)}

        ours, bare = rig.lab.devices
        samples = trial.alternate(
            partial(through, ours, ""), partial(through, bare, " with no rules"), rounds=5, seconds=7
        )
    for (name, unit), target in zip(units.items(), (0.9, 0.8), strict=True):
        yield compare(
            f"Through 65,000 blocks, {name}", samples, name, f"{name} with no rules", "share", target, unit
        )
