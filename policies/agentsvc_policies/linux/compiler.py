"""One policy as native rules, with no device at hand."""

from agentsvc_policies.addresses import FAMILIES
from agentsvc_policies.errors import invalid
from agentsvc_policies.interfaces import Interfaces
from agentsvc_policies.linux import planner
from agentsvc_policies.linux.layout import Layout
from agentsvc_policies.linux.lines import Site
from agentsvc_policies.linux.steps import Dialect
from agentsvc_policies.model import Policy


def check_placement(policy: Policy, placement: str) -> None:
    """A packet that has just arrived has no route yet. All that is known is that it will not leave by lo."""
    for rule in policy.rules if placement == "ingress" else ():
        if (paths := rule.match.paths) and ("delivered" in paths) != ("forwarded" in paths):
            cause = "NAT and routing decide whether a packet is delivered or forwarded"
            raise invalid(f"{cause}, so this needs the placement egress", "path")
        if (leaves := rule.match.out_interfaces) and {*leaves.names, *leaves.but} - {"*", "lo"}:
            cause = "is not known when a packet arrives, so it needs the placement egress"
            raise invalid(
                cause, "rules", rule.written.start, "out_interface" + "_except" * (leaves.names == ("*",))
            )


def check_reach(policy: Policy, outside: tuple[str, ...]) -> None:
    """An inbound rule for some other interface would seem to be enforced, and never be met."""
    for rule in policy.rules if policy.direction == "inbound" else ():
        for name in rule.match.in_interfaces.names if rule.match.in_interfaces else ():
            if name != "lo" and not any(map(Interfaces((name,)).has, outside)):
                cause = f"{name} is not in interfaces.outside, so an inbound policy never sees its packets"
                raise invalid(cause, "rules", rule.written.start, "in_interface")


def compile_policy(kind: type[Dialect], policy: Policy, site: Site) -> list[str]:
    """The commands that would load the policy on a device that holds nothing of ours."""
    kind.check(policy)
    commands: list[str] = []
    for family in FAMILIES:
        dialect, held = kind(site, family), planner.Held()
        layout = Layout(dialect)
        if layout.put(policy.name, policy):
            commands += script(dialect, planner.plan(dialect, held, layout.lines()), held)
    return commands


def script(dialect: Dialect, plan: planner.Plan, held: planner.Held) -> list[str]:
    batches = (batch for steps in plan.transactions for batch in dialect.batches(steps, held.listing))
    return [line for batch in batches for line in dialect.script(batch)]
