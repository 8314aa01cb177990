"""Aerleon's fastest route: in process and already imported, one term for all the addresses, no optimising.

For iptables that is its ipset generator; its plain one takes many times as long.
"""

import logging
from collections.abc import Sequence
from typing import Any

from aerleon.lib import cisco, ipset, naming, nftables, policy, policy_builder

from peers.linux_tools import Ssh

_TARGETS: dict[str, tuple[Any, dict[str, str]]] = {
    "linux_nftables": (nftables.Nftables, {"nftables": "inet input"}),
    "linux_iptables": (ipset.Ipset, {"ipset": "INPUT ACCEPT nostate noverbose"}),
    "cisco_ios": (cisco.Cisco, {"cisco": "PEER extended noverbose"}),
}
_END_OF_SETS = "# end:ipset-rules\n"
logging.getLogger("absl").setLevel(logging.ERROR)


def parse(platform: str, addresses: Sequence[str]) -> Any:
    networks: Any = {"networks": {"BAD": {"values": [{"address": address} for address in addresses]}}}
    terms = [{"name": "bad", "source-address": "BAD", "action": "deny"}, {"name": "rest", "action": "accept"}]
    document: Any = {
        "filename": "peer",
        "filters": [{"header": {"targets": _TARGETS[platform][1]}, "terms": terms}],
    }
    definitions = naming.Naming()
    definitions.ParseDefinitionsObject(networks, "")
    return policy.FromBuilder(policy_builder.PolicyBuilder(document, definitions, False, False))


def render(platform: str, parsed: Any) -> str:
    return str(_TARGETS[platform][0](parsed, 2))


def deploy(platform: str, addresses: Sequence[str], ssh: Ssh) -> None:
    """In one `ssh` command, with no read-back."""
    text = render(platform, parse(platform, addresses))
    if platform == "linux_nftables":
        ssh.run("nft -f -", text)
    else:
        sets, _, rules = text.partition(_END_OF_SETS)
        ssh.run(f"ipset restore && iptables-restore --noflush <<END\n*filter\n{rules}\nCOMMIT\nEND", sets)
