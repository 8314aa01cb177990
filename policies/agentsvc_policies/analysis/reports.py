"""Findings and differences as users see them: by written rule, with packets as text."""

from collections.abc import Mapping, Sequence
from typing import Any

from agentsvc_policies import packets
from agentsvc_policies.analysis.anomalies import Finding, find_anomalies
from agentsvc_policies.analysis.difference import compare
from agentsvc_policies.composition import EXEMPT, Met, Packet
from agentsvc_policies.model import Policy
from agentsvc_policies.parsing import written_rules
from agentsvc_policies.schema import PolicyDocument

Json = dict[str, Any]
Documents = Mapping[str, PolicyDocument]  # by name; without its document, joined rules have no number


def findings(document: PolicyDocument, policy: Policy, seconds: float) -> list[Json]:
    def described(finding: Finding) -> Json:
        return finding._asdict() | {"example": packets.describe(finding.example.going(policy.direction))}

    return list(map(described, find_anomalies(written_rules(document, policy), seconds)))


def changes(
    old: Sequence[Policy], new: Sequence[Policy], documents: tuple[Documents, Documents], seconds: float
) -> Json:
    def rule(met: Met | None, side: int, packet: Packet) -> Json | None:
        if met is None:
            return None
        policy, written = met[0], met[1].written
        if document := documents[side].get(policy.name):
            return {"policy": policy.name, "rule": packets.written_index(document, met, packet)}
        is_known = len(written) == 1 and not policy.optimized and policy.name != EXEMPT
        return {"policy": policy.name, "rule": written.start if is_known else None}

    found, complete = compare(old, new, seconds)
    listed = [
        {
            "before": change.before,
            "after": change.after,
            "direction": change.direction,
            "packets": change.outline,
            "example": packets.describe(change.example),
            "rule_before": rule(change.old_rule, 0, change.example),
            "rule_after": rule(change.new_rule, 1, change.example),
        }
        for change in found
    ]
    return {"equivalent": not found, "changes": listed, "complete": complete}
