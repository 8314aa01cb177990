"""`agentsvc bench-firewall`"""

import time
from collections.abc import Sequence
from contextlib import ExitStack, nullcontext
from functools import partial
from importlib import import_module
from ipaddress import IPv4Address
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from agentsvc.cli import bench_common
from agentsvc.cli.common import FILE, BadInput, given, option, print_json, service_options
from agentsvc_policies.errors import at, quoted

if TYPE_CHECKING:
    from agentsvc_benchmarks.firewall.rig import Rig, Services
    from agentsvc_benchmarks.report.model import Report
    from agentsvc_drivers.device import Device

_TAKEN_BY = {  # the options that only some experiments have
    "placement": ("rules", "seconds", "link", "pcap", "device"),
    "capacity": ("rules", "seconds"),
    "levels": (),
    "bandwidth": ("rules", "seconds", "source", "device"),
}


@click.command("bench-firewall")
@click.argument("experiment", type=click.Choice(list(_TAKEN_BY), case_sensitive=False))
@option("--quick", is_flag=True, help="Fewer points and repetitions: under two minutes on the lab.")
@option("--out", type=bench_common.FOLDER, help="For the report.  [default: bench-results/EXPERIMENT-TIME]")
@option("--repetitions", type=click.IntRange(1, 100), help="Of every trial.  [default: 3 to 10]")
@option(
    "--seconds", type=click.FloatRange(0.05, 300), help="Of a trial.  [default: under 1; on your device 1]"
)
@option("--rules", type=click.IntRange(1, 199_999), help="In the list.  [default: the study's]")
@option(
    "--platform",
    type=click.Choice(["linux_nftables", "linux_iptables"], case_sensitive=False),
    help="The lab's firewall.  [default: iptables for capacity, otherwise nftables]",
)
@option("--link", help="placement: the link's rate, like 1G.  [default: 10M and 100M; yours is measured]")
@option("--pcap", type=FILE, help="placement: replay this capture's sizes and times as the background load.")
@option("--inventory", "path", type=FILE, help="With --device: run on your own device, not on the lab.")
@option("--device", help="placement, bandwidth: a device with probes. The load will disturb its traffic.")
@option(
    "--source",
    multiple=True,
    metavar="ADDRESS:PORT",
    help="bandwidth on your device: another address of the probe host, and iperf3 port of the target.",
)
@service_options
def bench_firewall(
    experiment: str, path: Path | None, out: Path | None, as_json: bool, **options: Any
) -> None:
    """Repeat a published study of what a firewall's rules cost, and write a report.

    \b
      placement  does it matter whether rules sit on the incoming or the outgoing port?
      capacity   how much does a web server carry behind a packet filter, or ModSecurity?
      levels     what do seven ever stricter policies buy, and what do they cost?
      bandwidth  is the ceiling for each host or for all, and does a quota hold?

    It writes results.json, CSV and report.html, also when it is interrupted. Your own device is left
    as it was found. Exits 1 unless the run is complete and its checks pass.

    \b
    Example:
      agentsvc bench-firewall placement --quick --out placement
    """
    _check_usage(experiment, options)
    bench_common.need_extra()
    from agentsvc_benchmarks.firewall import capture, runner
    from agentsvc_benchmarks.firewall.lab_rig import PLATFORMS, LabRig
    from agentsvc_benchmarks.report import files
    from agentsvc_benchmarks.report.model import Report
    from agentsvc_benchmarks.report.setup import this_machine

    with at("--source"):
        sources = list(map(_source, options["source"]))
    with at("--pcap"):
        load = capture.read(options["pcap"]) if options["pcap"] else None
    sizes = {key: options[key] for key in ("quick", "repetitions", "seconds", "rules")}
    asked = runner.Options(**sizes, link_bits=bench_common.link_bits(options["link"]), capture=load)
    device = _own_device(experiment, path, options) if options["device"] else None
    study = import_module(f"agentsvc_benchmarks.firewall.{experiment}")
    report = Report(experiment, study.TITLE, study.STUDY, this_machine())
    folder = out or Path("bench-results", f"{experiment}-{time.strftime('%Y%m%d-%H%M%S')}")

    class Watcher(bench_common.Bar):
        def show(self, text: str) -> None:
            super().show(text)
            if report.runs:
                files.write_data(report, folder)
            if not self.is_shown and not as_json:
                click.echo(text, err=True)

    def write_report() -> None:
        if report.runs:
            files.write_all(report, folder)
            click.echo(f"The report is {folder / 'report.html'}", err=True)

    with bench_common.interruptible(), ExitStack() as last:
        last.callback(write_report)  # after the rules are removed, and while further signals are ignored
        with Watcher() as watcher, ExitStack() as stack:
            if device:
                rig = _own_rig(experiment, device, report, stack, sources, options)
            else:
                platform = options["platform"] or study.PLATFORM
                rig = LabRig(platform, _services(PLATFORMS[platform].name, options), report, stack)
            plan = study.plan(rig, report, asked)
            folder.mkdir(parents=True, exist_ok=True)
            runner.run(plan, report, asked, watcher)
    if as_json:
        print_json(files.as_data(report))
    else:
        _print(report)
    if not (report.complete and all(report.checks.values())):
        raise SystemExit(1)


def _check_usage(experiment: str, options: dict[str, Any]) -> None:
    """An option that the experiment lacks is an error if typed, and passed over if only a variable."""
    for name in sorted({name for names in _TAKEN_BY.values() for name in names} - set(_TAKEN_BY[experiment])):
        if given(name, environment=False) or (name == "device" and options[name]):
            raise click.UsageError(f"{experiment} has no --{name}")
        options[name] = () if name == "source" else None
    if options["device"] and options["platform"]:
        raise click.UsageError("--platform is for the lab, and cannot go with --device")
    for name, flag in (("path", "--inventory"), ("source", "--source")):
        if given(name, environment=False) and not options["device"]:
            raise click.UsageError(f"{flag} needs --device")


def _source(text: str) -> tuple[str, int]:
    address, _, port = text.strip().rpartition(":")
    if not (address and port.isdecimal() and 0 < int(port) < 65536):
        raise ValueError(f"{quoted(text)} is not an IPv4 address and a port, like 192.0.2.9:5202")
    return str(IPv4Address(address)), int(port)


def _own_device(experiment: str, path: Path | None, options: dict[str, Any]) -> "Device":
    device = bench_common.own_device(path, name := options["device"])
    if not device.probes:
        raise BadInput(f"{name} has no probes in {path}; they say where the load goes")
    if not (device.probes.throughput or options["link"]):
        instead = ", or --link" * (experiment == "placement")
        raise BadInput(f"{experiment} needs probes.throughput for {name} in {path}{instead}")
    return device


def _services(name: str, options: dict[str, Any]) -> "Services":
    return partial(bench_common.own_service, name, bound=True, folder=options["folder"])


def _own_rig(
    experiment: str,
    device: "Device",
    report: "Report",
    stack: ExitStack,
    sources: Sequence[tuple[str, int]],
    options: dict[str, Any],
) -> "Rig":
    from agentsvc_benchmarks.deploy import SCRATCH_NAME, scratch_list
    from agentsvc_benchmarks.firewall.rig import OwnRig
    from agentsvc_drivers.driver import Scope

    name = options["device"]
    if running := bench_common.running_service(name, options):
        if experiment == "placement":
            raise click.ClickException(
                f"a running service manages {name}, and keeps its rules in one place; stop it for this run"
            )
        return OwnRig(name, device, lambda _: nullcontext(running), report, stack, sources)
    stack.enter_context(scratch_list(device, Scope(SCRATCH_NAME)))  # in case a signal cuts a removal short
    return OwnRig(name, device, _services(name, options), report, stack, sources)


def _print(report: "Report") -> None:
    paragraphs = [
        *(f"Published: {each.published}\nHere ({each.verdict}): {each.measured}" for each in report.findings),
        *report.remarks,
        *(f"FAILED: {what}" for what, passed in report.checks.items() if not passed),
        *report.conclusions,
    ]
    for paragraph in paragraphs:
        click.echo(
            "\n".join(click.wrap_text(line, 100, subsequent_indent="  ") for line in paragraph.split("\n"))
        )
        click.echo()
