"""Is a firewall's ceiling for each host, or for all of them? After Lee, Kim, Park and Woo."""

from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager, contextmanager, nullcontext
from functools import partial

from agentsvc_benchmarks.firewall import servers, tools
from agentsvc_benchmarks.firewall.lab_rig import LabRig
from agentsvc_benchmarks.firewall.rig import Pair, Rig
from agentsvc_benchmarks.firewall.runner import BASELINE, Arm, Options, Plan, Task, verdict
from agentsvc_benchmarks.report.model import (
    GENERATOR,
    MATTERS,
    NO_RULES,
    Figure,
    Holds,
    NotMeasured,
    Points,
    Reading,
    Report,
    Sweep,
    number,
)
from agentsvc_drivers.errors import Unusable
from agentsvc_drivers.probes import ProbeFailed

TITLE = "Bandwidth for one host, and for many"
STUDY = "Lee, Kim, Park and Woo: two high-speed firewalls, measured with iperf, FTP and wget"
PLATFORM = "linux_nftables"

_RULES, _NO_QUOTA, _QUOTA, _CAP = "agentsvc", "shared link", "shared link, limit rule", "cap for each host"
_STREAMS = 8
_LINK_MBPS, _CAP_MBPS = 200, 20  # the planted faults
_TOLERANCE, _BUSY_PERCENT = 0.1, 80
_CLEARLY_MORE = 0.5  # a share that even single runs show
_PUBLISHED_CAP_MBPS = 1000
_FILE_BYTES = 64_000_000
_MBPS = Figure("mbps", "Throughput", "Mbit/s", relative_resolution=0.05)
_FIGURES = (_MBPS, Figure("cpu", "Firewall's CPU", "%", resolution=5))
_SHARES = (
    Figure("greedy", f"The host with {_STREAMS} streams", "Mbit/s", relative_resolution=0.05),
    Figure("other", "The host with one", "Mbit/s", relative_resolution=0.05),
)


class _Load:
    def __init__(self, rig: Rig, seconds: float) -> None:
        self._rig, self._seconds = rig, seconds
        self.bare_mbps = tools.transfer(rig.outside.run(tools.iperf3(rig.pairs[0], 1))).mbps

    def one_host(self, way: str, option: str, _: str, value: int) -> Reading:
        options = option.format(value), "--reverse" * (way == "outbound")
        command = tools.iperf3(self._rig.pairs[0], self._seconds, *options, rate_mbps=self.bare_mbps)
        return self._total([command], self._seconds)

    def hosts(self, way: str, arm: str, count: int) -> Reading:
        """Only the addresses vary, since more clients would get more from a generator with several cores.

        Always for whole seconds, so that the hosts really send at the same time.
        """
        (seconds, omit), pairs = self._timing(arm), self._rig.pairs
        options = f"--parallel {max(1, _STREAMS // len(pairs))}", "--reverse" * (way == "outbound")
        clients = (pair._replace(source=pairs[index % count].source) for index, pair in enumerate(pairs))
        commands = [tools.iperf3(client, seconds, *options, omit=omit) for client in clients]
        return self._total(commands, seconds + omit)

    def shares(self, arm: str, _: object) -> Reading:
        seconds, omit = self._timing(arm)
        senders = zip(self._rig.pairs, (_STREAMS, 1), strict=False)
        commands = [
            tools.iperf3(pair, seconds, f"--parallel {streams}", omit=omit) for pair, streams in senders
        ]
        moved = map(tools.transfer, tools.together(self._rig.outside, commands, seconds + omit))
        return Reading({figure.key: each.mbps for figure, each in zip(_SHARES, moved, strict=False)})

    def _timing(self, arm: str) -> tuple[float, int]:
        """A limit rule lets a second's worth through at once, so its first second is left out."""
        is_slow = arm in (_NO_QUOTA, _QUOTA, _CAP)
        return max(self._seconds, 2 if is_slow else 1), int(arm in (_QUOTA, _CAP))

    def _total(self, commands: Sequence[str], seconds: float) -> Reading:
        with self._rig.metered() as load:
            outputs = tools.together(self._rig.outside, commands, seconds)
        moved = list(map(tools.transfer, outputs))
        ends = [percent for each in moved for percent in each.ends]
        # In the lab the ends share cores, but those may also be busy with programs that are not ours.
        shared = load.get("hosts", 0) if sum(ends) > _BUSY_PERCENT / 3 else 0
        return _reading(sum(each.mbps for each in moved), load, max(shared, *ends))


def _reading(mbps: float, load: dict[str, float], generator_percent: float) -> Reading:
    values = {"mbps": mbps} | {key: load[key] for key in load.keys() & {"cpu"}}
    is_limit = generator_percent > max(_BUSY_PERCENT, load.get("cpu", 0))
    return Reading(values, limit=GENERATOR if is_limit else None)


def plan(rig: Rig, report: Report, options: Options) -> Plan:
    lab = rig if isinstance(rig, LabRig) else None
    rig.need("iperf3", *("wget", "apache2", "vsftpd") * bool(lab))
    seconds, rules = options.seconds or (0.07 if lab else 1), options.rules or rig.most_rules(550)
    for pair in () if lab else rig.pairs:
        try:
            tools.transfer(rig.outside.run(tools.iperf3(pair, 0.5, rate_mbps=4)))
        except ProbeFailed as error:
            raise Unusable(f"from {pair.source} to port {pair.port} of {pair.target}: {error}") from None
    load = _Load(rig, seconds)
    arms = [BASELINE, rig.list_arm(_RULES, rules, linear=False)]
    report.setup |= {
        "Rules": f"{rules:,}, each denying one host that sends no load",
        "Trials": f"{seconds:g} s, and {max(seconds, 1):g} s for several hosts; RFC 9411 recommends 300 s",
    }
    most, ways = len(rig.pairs), options.pick(("inbound", "outbound"), ("inbound",))
    counts = sorted({1, most} | options.pick({min(2, most)}, set()))
    largest = int(rig.outside.run("sort -n /proc/sys/net/core/[rw]mem_max | head -1")) // 1024
    windows = [kb for kb in options.pick([64 << n for n in range(7)], [64, 1024]) if kb <= largest]
    tasks = []
    for way in ways:
        how = "The same iperf3 clients and streams, sent from one address or shared among several."
        sweep = Sweep(f"hosts-{way}", f"Several addresses, {way}", "Hosts", _FIGURES, how)
        tasks.append(Task(sweep, counts, partial(load.hosts, way), max(seconds, 1), arms, 5))
    for way in ("inbound", "outbound"):
        sweep = Sweep(
            f"streams-{way}", f"Parallel streams, {way}", "Streams", _FIGURES, "iperf3, from one address."
        )
        streams = options.pick((1, 2, 4, _STREAMS), (1, _STREAMS))
        tasks.append(Task(sweep, streams, partial(load.one_host, way, "--parallel {}"), seconds + 0.05, arms))
        how = f"One iperf3 stream. The probe host allows windows of up to {largest:,} KB."
        sweep = Sweep(f"window-{way}", f"TCP window, {way}", "Window (KB)", _FIGURES, how)
        tasks.append(Task(sweep, windows, partial(load.one_host, way, "--window {}K"), seconds + 0.05, arms))
    conclusions = [partial(_ceilings, report, most)]
    quota_mbps = max(1, round((_LINK_MBPS if lab else load.bare_mbps) / 5))
    if rig.is_linux:
        tasks.insert(1, _quota(rig, load, quota_mbps))
        conclusions.append(partial(_quota_holds, report, quota_mbps, most))
    else:
        report.remarks.append("The quota was not tried: this platform has no limit rule.")
    if lab:
        for pair in lab.pairs[1:]:
            lab.keep(servers.iperf3(lab, lab.inside, pair.port))
        tasks.insert(2, _planted(lab, load, tasks[1].arms[0]))
        tasks.append(_downloads(lab, arms))
        conclusions.append(partial(_planted_are_found, report, most))
    else:
        report.remarks.append("FTP and wget, and the planted faults, run only in the lab.")
    return Plan(
        tasks,
        options.pick(10, 3),
        conclusions,
        {
            "One firewall, sold as 12 Gbit/s, gave any one host under 1 Gbit/s however many streams it"
            " opened. Only more hosts revealed the rest.": partial(_per_host_here, most),
            "Another gave one host 7 to 8 Gbit/s, most of what it had.": partial(_one_gets_most, most),
        }
        | ({"Firewalls need a quota for each user.": partial(_quota_helps, most)} if rig.is_linux else {}),
    )


def _quota(rig: Rig, load: _Load, mbps: int) -> Task:
    greedy = rig.pairs[0]
    rule = _limit([greedy], mbps)
    arms = [
        Arm(_NO_QUOTA, partial(_shaped, rig, nullcontext())),
        Arm(_QUOTA, lambda: _shaped(rig, rig.rules(rule))),
    ]
    link = f" on a link shaped to {_LINK_MBPS} Mbit/s" * isinstance(rig, LabRig)
    how = (
        f"Two hosts send at once{link}. The limit rule gives the one with {_STREAMS} streams {mbps:,} Mbit/s."
    )
    return Task(
        Sweep("quota", "A quota for one host", "", _SHARES, how, _NO_QUOTA),
        ["shares"],
        load.shares,
        2.6,
        arms,
        3,
    )


def _planted(rig: LabRig, load: _Load, shaped: Arm) -> Task:
    arms = [shaped, Arm(_CAP, lambda: _shaped(rig, rig.rules(_limit(rig.pairs, _CAP_MBPS))))]
    how = (
        f"The method on two known faults: a link shaped to {_LINK_MBPS} Mbit/s, and the same link"
        f" with a limit of {_CAP_MBPS} Mbit/s for each source."
    )
    sweep = Sweep("planted", "Planted ceilings", "Hosts", (_MBPS,), how, None)
    return Task(sweep, (1, len(rig.pairs)), partial(load.hosts, "inbound"), 2.6, arms, 3)


def _downloads(rig: LabRig, arms: Sequence[Arm]) -> Task:
    path = servers.publish(rig, _FILE_BYTES)
    for node in (rig.outside, rig.inside):
        rig.keep(servers.web(rig, node))
        rig.keep(servers.ftp(rig, node))

    def download(_: str, x: str) -> Reading:
        client, server = (rig.inside, rig.pairs[0].source) if "inbound" in x else (rig.outside, rig.target)
        url = f"ftp://{server}{path}" if "FTP" in x else f"http://{server}:{servers.WEB_PORT}{path}"
        with rig.metered() as load:
            seconds = tools.wget(client, [url])
        return _reading(_FILE_BYTES * 8 / 1e6 / seconds, load, load["hosts"])

    how = f"wget fetches {_FILE_BYTES // 10**6} MB from Apache or vsftpd, its start and login included."
    xs = [f"{protocol} {way}" for protocol in ("HTTP", "FTP") for way in ("inbound", "outbound")]
    return Task(Sweep("downloads", "Downloads", "", _FIGURES[:1], how), xs, download, 0.1, arms)


def _limit(pairs: Sequence[Pair], mbps: int) -> dict[str, object]:
    """It meets the test's own traffic, and nothing else."""
    sources, targets, ports = zip(*pairs, strict=True)
    services = [f"tcp/{port}" for port in ports]
    return {
        "action": "limit",
        "source": sources,
        "destination": targets,
        "service": services,
        "rate": f"{mbps}Mbps",
    }


@contextmanager
def _shaped(rig: Rig, rules: AbstractContextManager[object]) -> Iterator[None]:
    shape = rig.shape if isinstance(rig, LabRig) else lambda _: None
    with rules:
        shape(_LINK_MBPS * 10**6)
        yield
        shape(None)


def ceiling(points: Points, sweep: str, series: str, hosts: int) -> tuple[str | None, str]:
    """A ceiling is for each host if the same streams get more from several addresses."""
    one, many = (points.at(sweep, series, count, "mbps") for count in (1, hosts))
    if hosts == 1:
        return None, f"one host gets {one}; whether more would get more needs a second address (--source)"
    figures, outcome = f"one host gets {one}, and {hosts} together {many}", many.against(one)
    gets_more = many.mean > one.mean * (1 + (MATTERS if outcome else _CLEARLY_MORE))
    if gets_more and outcome != "within noise" and not one.is_lower_bound:
        return "per host", f"{figures}: the ceiling is for each host"
    if one.is_lower_bound or many.is_lower_bound:
        return GENERATOR, f"{figures}: the load generator gave out before any ceiling of the firewall's"
    if outcome == "within noise" and many.may_exceed(one, _CLEARLY_MORE):
        return None, f"{figures}: the runs vary too much to tell what kind of ceiling that is"
    return "total", f"{figures}: the ceiling is for all hosts together"


def _ceilings(report: Report, hosts: int, points: Points) -> str:
    report.answers["ceiling"], text = ceiling(points, "hosts-inbound", _RULES, hosts)
    ruled, bare = (points.at("hosts-inbound", name, hosts, "mbps") for name in (_RULES, NO_RULES))
    noise = ", which is within the noise" * (ruled.against(bare) == "within noise")
    return f"With agentsvc's rules, {text}. With no rules the figure is {bare}{noise}."


def _quota_holds(report: Report, quota: int, hosts: int, points: Points) -> str:
    before, after = (points.at("quota", name, "shares", "greedy") for name in (_NO_QUOTA, _QUOTA))
    report.check(
        f"The limit rule holds its host to {quota:,} Mbit/s, and leaves it at least half of that",
        quota / 2 < after.mean < quota * (1 + 2 * _TOLERANCE),
    )
    text = f"A limit rule of {quota:,} Mbit/s takes a host with {_STREAMS} streams from {before} to {after}."
    if hosts == 1:
        return text
    before, after = (points.at("quota", name, "shares", "other") for name in (_NO_QUOTA, _QUOTA))
    report.check("The other host keeps its share", after.mean > before.mean * (1 - MATTERS))
    return f"{text} Another host, with one stream, goes from {before} to {after}."


def _planted_are_found(report: Report, hosts: int, points: Points) -> str:
    found = []
    for name, fault, wanted, mbps in (
        (_NO_QUOTA, "shaped link", "total", _LINK_MBPS),
        (_CAP, "cap", "per host", _CAP_MBPS),
    ):
        kind, _ = ceiling(points, "planted", name, hosts)
        rate = points.at("planted", name, hosts, "mbps").mean / (hosts if kind == "per host" else 1)
        passed = kind == wanted and abs(rate / mbps - 1) <= _TOLERANCE
        report.check(
            f"The planted {fault} of {mbps} Mbit/s is found as {wanted}, within {_TOLERANCE:.0%}", passed
        )
        report.answers[f"planted {fault}"] = kind
        found.append(
            f"a {fault} of {mbps} Mbit/s reads as {number(rate)} Mbit/s, {kind or 'of no clear kind'}"
        )
    return f"Of the planted faults, {'; '.join(found)}."


def _per_host_here(hosts: int, points: Points) -> tuple[str, Holds]:
    kind, text = ceiling(points, "hosts-inbound", _RULES, hosts)
    if kind in ("per host", "total"):
        return f"Here {text}.", verdict(kind == "per host")
    is_above = points.at("hosts-inbound", _RULES, 1, "mbps").mean > _PUBLISHED_CAP_MBPS
    return f"Here {text}.", "does not hold" if is_above else "undecided"


def _one_gets_most(hosts: int, points: Points) -> tuple[str, Holds]:
    kind, text = ceiling(points, "hosts-inbound", _RULES, hosts)
    if kind not in ("per host", "total"):
        return f"What this firewall has in all is not known: {text}.", "undecided"
    one, many = (points.at("hosts-inbound", _RULES, count, "mbps") for count in (1, hosts))
    share = one.mean / many.mean
    return f"One host gets {share:.0%} of what {hosts} do.", verdict(share > 0.5)


def _quota_helps(hosts: int, points: Points) -> tuple[str, Holds]:
    if hosts == 1:
        raise NotMeasured("it needs a second address (--source)")
    before, after = (points.at("quota", name, "shares", "other") for name in (_NO_QUOTA, _QUOTA))
    text = f"Beside a host with {_STREAMS} streams another gets {before}, and with a quota {after}."
    return text, verdict(after.exceeds(before))
