"""Does it matter on which port the rules sit? After Saliou, Buchanan, Graves and Munoz (2006)."""

from collections.abc import Callable
from functools import partial

from agentsvc_benchmarks.firewall import capture, tools
from agentsvc_benchmarks.firewall.knee import KNEE, TRIALS, Search
from agentsvc_benchmarks.firewall.lab_rig import LabRig
from agentsvc_benchmarks.firewall.placement_findings import (
    PLACES,
    QUEUEING_MS,
    findings,
    knees,
    latency_sweep,
    recommend,
    speed,
)
from agentsvc_benchmarks.firewall.rig import Rig
from agentsvc_benchmarks.firewall.runner import BASELINE, Options, Plan, Task
from agentsvc_benchmarks.report.model import (
    GENERATOR,
    Figure,
    Reading,
    Report,
    Sweep,
)
from agentsvc_drivers.errors import Unusable, one_line
from agentsvc_drivers.probes import ProbeFailed

TITLE = "Where the rules should sit"
STUDY = "Saliou, Buchanan, Graves and Munoz (2006): 65,000 rules on a Cisco 2600"
PLATFORM = "linux_nftables"

_LEAD_SECONDS = 0.05  # for the load to build up
_STEP = 0.08
_BUSY_PERCENT = 50  # a full core reads about 70, since a reading includes the start and end of its trial
_LATENCY = (
    Figure("latency_ms", "Round trip", "ms", resolution=1, relative_resolution=0.1, chart="log"),
    Figure("cpu", "Firewall's CPU", "%", resolution=5),
    Figure("loss", "Probes lost", "%", resolution=5, chart=None),
    Figure("load_mbps", "Load sent", "Mbit/s", relative_resolution=0.05, chart=None),
)
_THROUGHPUT = Figure("mbps", "Throughput", "Mbit/s", relative_resolution=0.1)
_KNEE = Figure(KNEE, "Background load", "Mbit/s", relative_resolution=1.5 * _STEP)


class _Load:
    """Probes through the firewall, while a capture is replayed through it."""

    def __init__(self, rig: Rig, packets: list[capture.Packet], seconds: float) -> None:
        self._rig, self._host, self._seconds = rig, rig.outside, seconds
        if said := self._host.run(f"{self._host.as_root}true"):
            raise Unusable(f"hping3 and tcpreplay need root or sudo on the probe host: {one_line(said)}")
        self._route = capture.route(self._host, rig.target)
        self._path = self._host.put("load.pcap", capture.rewritten(packets, self._route))
        port = rig.probes.latency.port if rig.probes.latency else None
        self._hping = tools.hping3(self._host, rig.target, port, seconds)
        self._idle_ms = tools.round_trips(self._host.run(self._hping, seconds))[0]

    def latency(self, link: int, mbps: float | None) -> Reading:
        """With None, the load is as it was recorded."""
        output, reading = self._during(link, mbps, self._hping, self._seconds)
        try:
            reading.values["latency_ms"], reading.values["loss"] = tools.round_trips(output)
        except ProbeFailed as error:
            reading.failures = dict.fromkeys(("latency_ms", "loss"), str(error))
        if not self._is_queueing(reading) and reading.values["load_mbps"] < 0.9 * (mbps or 0):
            reading.limit = GENERATOR  # a full firewall also holds the sender back, but then probes wait
        return reading

    def step(self, link: int, mbps: float) -> Reading:
        reading = self.latency(link, mbps)
        if self._is_queueing(reading):
            reading.limit = "firewall's CPU" if reading.values.get("cpu", 0) > _BUSY_PERCENT else "queueing"
        return reading

    def throughput(self, link: int, mbps: float | None) -> Reading:
        seconds = max(1, round(self._seconds))
        output, reading = self._during(link, mbps, tools.iperf3(self._rig.pairs[0], seconds), seconds + 0.1)
        moved = tools.transfer(output)
        return Reading(
            reading.values | {"mbps": moved.mbps}, limit=GENERATOR if max(moved.ends) > 90 else None
        )

    def _is_queueing(self, reading: Reading) -> bool:
        waited = reading.values.get("latency_ms", float("inf")) - self._idle_ms
        return waited > QUEUEING_MS or reading.values["loss"] > 10

    def _during(self, link: int, mbps: float | None, probe: str, seconds: float) -> tuple[str, Reading]:
        if isinstance(self._rig, LabRig):
            self._rig.shape(link)
        replay = tools.tcpreplay(self._host, self._route.interface, self._path, mbps, _LEAD_SECONDS + seconds)
        commands = [probe] if mbps == 0 else [f"sleep {_LEAD_SECONDS}; {probe}", replay]
        with self._rig.metered() as load:
            output, *replayed = tools.together(self._host, commands, seconds)
        values = {"load_mbps": tools.replayed_mbps(replayed[0]) if replayed else 0}
        if replayed:  # the answer comes when the queues are empty
            self._host.run(f"ping -n -c 1 -W 1 {self._rig.target}")
        return output, Reading(values | {key: load[key] for key in load.keys() & {"cpu"}})


def plan(rig: Rig, report: Report, options: Options) -> Plan:
    rig.need("hping3", "tcpreplay", *["iperf3"] * bool(rig.pairs))
    background = options.capture or capture.generated()
    seconds = options.seconds or (0.2 if isinstance(rig, LabRig) else 1)
    load, links = _Load(rig, background.packets, seconds), _links(rig, options)
    rules = options.rules or rig.most_rules(65_000)
    forms = ("linear", "agentsvc") if rig.is_linux else ("agentsvc",)
    arms = [BASELINE]
    arms += (
        rig.list_arm(f"{form}, {place}", rules, linear=form == "linear", placement=place)
        for form in forms
        for place in PLACES
    )
    report.setup |= {
        "Rules": f"{rules:,}, each denying one host that sends no load. Every packet of a trial meets them",
        "Links": " and ".join(map(speed, links)) + (", shaped with tbf" if isinstance(rig, LabRig) else ""),
        "Background load": f"{background}. Each trial replays it from its start",
        "Trials": f"{seconds:g} s for latency, where RFC 9411 recommends 300 s",
    }

    def at_share(measure: Callable[[int, float | None], Reading], link: int, _: str, share: str) -> Reading:
        return measure(link, None if share == "recorded" else link / 1e8 * float(share.rstrip("%")))

    search = Search(
        report,
        Sweep("knee-trials", "The trials of the search", "Background load (Mbit/s)", _LATENCY, TRIALS, None),
        partial(load.step, links[-1]),
        (links[-1] / 1e8, links[-1] * 0.9 / 1e6),
        _STEP,
    )
    how = f"The highest load, up to 90% of the link, that adds under {QUEUEING_MS} ms and loses few probes."
    knee = Sweep(KNEE, f"The knee at {speed(links[-1])}", "", (_KNEE,), how)
    tasks = [Task(knee, [KNEE], search, 3 * (seconds + 0.1), arms)]
    shares = options.pick(("0%", "recorded", "10%", "25%", "50%", "75%"), ("0%", "recorded", "50%"))
    for link in links:
        how = "The median of hping3's round trips, while tcpreplay sends the load. hping3 adds up to 1 ms."
        sweep = Sweep(latency_sweep(link), f"Latency at {speed(link)}", "Background load", _LATENCY, how)
        tasks.append(Task(sweep, shares, partial(at_share, load.latency, link), seconds + 0.1, arms))
    for link in links if rig.pairs else ():
        title, how = f"Throughput at {speed(link)}", "One iperf3 stream, in the direction of the load."
        sweep = Sweep(
            f"throughput-{link // 10**6}M", title, "Background load", (_THROUGHPUT, _LATENCY[1]), how
        )
        measure = partial(at_share, load.throughput, link)
        loads = ("0%", "25%") if link == links[-1] and not options.quick else ("25%",)
        tasks.append(Task(sweep, loads, measure, max(seconds, 1) + 0.1, arms, 3))
    if not rig.pairs:
        report.remarks.append("Throughput was not measured: the inventory has no probes.throughput.")
    conclusions = [partial(knees, forms), partial(recommend, report)]
    listed = forms[0]  # a router keeps agentsvc's rules as a linear list
    return Plan(tasks, options.pick(5, 3), conclusions, findings(listed))


def _links(rig: Rig, options: Options) -> list[int]:
    """On a user's device, loads are shares of what one stream gets with no rules, and of 1 Gbit/s at most."""
    if options.link_bits:
        return [options.link_bits]
    if isinstance(rig, LabRig):
        return options.pick([10**7, 10**8], [10**8])
    mbps = tools.transfer(rig.outside.run(tools.iperf3(rig.pairs[0], 1))).mbps
    return [min(max(round(mbps), 1), 1000) * 10**6]
