"""What the runs of `placement` say: the recommendation, and which published findings hold."""

from collections import Counter
from collections.abc import Callable
from functools import partial
from typing import NamedTuple

from agentsvc_benchmarks.firewall.knee import KNEE
from agentsvc_benchmarks.firewall.runner import opposite, verdict
from agentsvc_benchmarks.firewall.tools import NO_ANSWER
from agentsvc_benchmarks.report.model import (
    GENERATOR,
    NO_RULES,
    Holds,
    Key,
    NotMeasured,
    Point,
    Points,
    Report,
    number,
)

PLACES = ("ingress", "egress")
QUEUEING_MS = 5  # this far above the idle round trip, packets are waiting
_SAME, _OPEN = "same", "open"


class _Rise(NamedTuple):
    text: str
    calm: int  # the highest share of the link that was really sent, and made no packet wait
    share: int | None = None  # the first that did

    def by(self, share: int) -> bool | None:
        """Whether packets wait at this load. None if it lies between the two that are known."""
        return True if self.share and self.share <= share else False if self.calm >= share else None


def latency_sweep(link: int) -> str:
    return f"latency-{link // 10**6}M"


def speed(link: int) -> str:
    return f"{number(link / 1e6)} Mbit/s"


def findings(form: str) -> dict[str, Callable[[Points], tuple[str, Holds]]]:
    judges = {
        "At 10 Mbit/s, latency rose above 25% load with the rules incoming, and above 50% outgoing.": _at_ten,
        "At 100 Mbit/s, incoming rules made latency soar above 10% load, and the network unusable above"
        " 25%.": _incoming_soars,
        "At 100 Mbit/s, outgoing rules held.": _outgoing_holds,
    }
    return {published: partial(judge, form) for published, judge in judges.items()}


def better_placement(points: Points, form: str) -> tuple[str | None, str]:
    """One wins if it is better twice, since once may be chance, and never worse. Also gives the score.

    They are the same only if neither is ever better, and most comparisons could have shown it.
    """
    score = Counter(
        _compare(ingress, egress)
        for key, ingress in points.items()
        if key.series == f"{form}, ingress"
        and key.figure in ("latency_ms", "mbps", KNEE)
        and key.sweep != "knee-trials"
        and (egress := points.get(key._replace(series=f"{form}, egress")))
    )
    text = f"of {score.total()} comparisons, {score['ingress']} favour ingress and {score['egress']} egress"
    if score[_OPEN]:
        text += f", and {score[_OPEN]} cannot tell, for noise, failures or too few runs"
    worse, better = sorted(PLACES, key=score.__getitem__)
    if score[better] >= 2 and not score[worse]:
        return better, text
    return "either" if not score[better] and score[_SAME] > 2 * score[_OPEN] else None, text


def _compare(ingress: Point, egress: Point) -> str:
    """The better place, or else whether the two are known to be the same."""
    if not (ingress.estimate and egress.estimate):
        works, fails = ("ingress", egress) if ingress.estimate else ("egress", ingress)
        return works if (ingress.estimate or egress.estimate) and len(fails.failures) > 1 else _OPEN
    if (outcome := ingress.against(egress)) in ("higher", "lower"):
        good = "lower" if ingress.figure.key == "latency_ms" else "higher"
        better, worse = ("ingress", egress) if outcome == good else ("egress", ingress)
        return _OPEN if worse.limit == GENERATOR else better
    is_open = GENERATOR in (ingress.limit, egress.limit) or ingress.may_exceed(egress)
    return _OPEN if is_open or egress.may_exceed(ingress) else _SAME


def recommend(report: Report, points: Points) -> str:
    for place in PLACES:
        if not any(point.estimate for key, point in points.items() if key.series == f"agentsvc, {place}"):
            raise NotMeasured(f"no trial succeeded with {place}")
    best, score = better_placement(points, "agentsvc")
    report.answers["placement"] = best
    if best == "either":
        return f"Placement makes no difference to agentsvc's rules here: {score}. Keep the default, ingress."
    if best:
        return f"Set placement: {best}. With agentsvc's rules, {score}."
    return f"This run cannot recommend a placement: {score}. Try more --repetitions or --seconds."


def knees(forms: tuple[str, ...], points: Points) -> str:
    names = (NO_RULES, *(f"{form}, {place}" for form in forms for place in PLACES))
    found = {name: points.at(KNEE, name, KNEE, KNEE) for name in names}
    carried = "; ".join(f"{name}: {point if point.estimate else 'failed'}" for name, point in found.items())
    linear = f" For the linear list, {better_placement(points, 'linear')[1]}." if "linear" in forms else ""
    return f"Background load carried without queueing. {carried[0].upper()}{carried[1:]}.{linear}"


def _rise(points: Points, link: int, series: str) -> _Rise:
    """Where, among the study's loads, packets begin to wait with the rules but not without them."""
    sweep, calm = latency_sweep(link), 0
    if Key(sweep, series, "0%", "latency_ms") not in points:
        raise NotMeasured(f"this run had no link of {speed(link)}")
    if not points.at(sweep, series, "0%", "latency_ms").estimate:
        raise NotMeasured(f"with {series} no probe was answered, even with no load")
    for share in (10, 25, 50, 75):
        if not (point := points.get(Key(sweep, series, f"{share}%", "latency_ms"))):
            continue
        baseline = points.at(sweep, NO_RULES, f"{share}%", "latency_ms")
        is_silent = sum(NO_ANSWER in failure for failure in point.failures) > point.runs
        if is_silent or point.mean > baseline.mean + QUEUEING_MS:
            reached = "no answer" if is_silent else point
            return _Rise(
                f"has risen at {share}% load, to {reached} against {baseline} with no rules", calm, share
            )
        if point.limit != GENERATOR:
            calm = share
    return _Rise(
        f"stays within {QUEUEING_MS} ms of the baseline up to {calm}% load, the most that was sent", calm
    )


def _at_ten(form: str, points: Points) -> tuple[str, Holds]:
    incoming, outgoing = (_rise(points, 10**7, f"{form}, {place}") for place in PLACES)
    is_later = incoming.share is not None and outgoing.by(incoming.share) is False
    text = f"Incoming, latency {incoming.text}. Outgoing, it {outgoing.text}."
    return text, verdict(incoming.by(50), outgoing.by(75), is_later)


def _incoming_soars(form: str, points: Points) -> tuple[str, Holds]:
    rise = _rise(points, 10**8, f"{form}, ingress")
    loaded, bare = (
        points.at("throughput-100M", name, "25%", "mbps") for name in (f"{form}, ingress", NO_RULES)
    )
    starved = not loaded.estimate or loaded.mean < bare.mean / 2
    left = loaded if loaded.estimate else "nothing"
    text = f"Latency {rise.text}. At 25% load a TCP stream gets {left}, against {bare}."
    return text, verdict(rise.by(25), starved)


def _outgoing_holds(form: str, points: Points) -> tuple[str, Holds]:
    rise = _rise(points, 10**8, f"{form}, egress")
    return f"Latency {rise.text}.", verdict(opposite(rise.by(75)))
