"""One policy as native rules, with no device at hand."""

from agentsvc_policies.addresses import FAMILIES
from agentsvc_policies.linux import planner
from agentsvc_policies.linux.layout import Layout
from agentsvc_policies.linux.lines import Site
from agentsvc_policies.linux.steps import Dialect
from agentsvc_policies.model import Policy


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
