"""The `agentsvc` command. Each command imports what it needs as it runs, so that all start quickly."""

import click

from agentsvc.cli import (
    analysis,
    bench,
    bench_firewall,
    changes,
    device,
    follow,
    importing,
    offline,
    router,
    serve,
    status,
    store,
    tokens,
)
from agentsvc.cli.common import Commands


@click.group(cls=Commands, context_settings={"help_option_names": ["-h", "--help"], "max_content_width": 100})
@click.version_option(package_name="agentsvc")
def main() -> None:
    """Turn security decisions into enforced firewall rules, and measure what that cost.

    Settings can also come from variables: --state from AGENTSVC_STATE, and so on.
    Exit status: 0 done, 1 a failure or finding, 2 bad usage or input.

    \b
    Example:
      agentsvc serve --inventory inventory.yaml &
      agentsvc block 198.51.100.7 --ttl 15m
    """


for command in (
    serve.serve,
    serve.lab,
    changes.apply,
    changes.withdraw,
    changes.rollback,
    changes.confirm,
    changes.block,
    changes.unblock,
    status.status,
    follow.follow,
    device.device,
    device.reload,
    tokens.token,
    store.store,
    offline.compile_policy,
    importing.import_file,
    analysis.check,
    analysis.diff,
    analysis.trace,
    bench.bench_deploy,
    bench_firewall.bench_firewall,
):
    main.add_command(command)
serve.lab.add_command(router.router)
