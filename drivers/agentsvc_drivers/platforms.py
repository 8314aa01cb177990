"""Every platform, by the name that the inventory gives it."""

from agentsvc_drivers.driver import Platform
from agentsvc_drivers.ios.platform import Ios
from agentsvc_drivers.linux.iptables_tools import IptablesTools
from agentsvc_drivers.linux.nft_tools import NftTools
from agentsvc_drivers.linux.platform import Linux
from agentsvc_policies.errors import quoted
from agentsvc_policies.linux.iptables import Iptables
from agentsvc_policies.linux.nftables import Nftables

PLATFORMS: dict[str, Platform] = {
    "cisco_ios": Ios(),
    "linux_nftables": Linux(Nftables, NftTools),
    "linux_iptables": Linux(Iptables, IptablesTools),
}


def platform_named(name: str) -> Platform:
    if name not in PLATFORMS:
        raise ValueError(f"{quoted(name)} is not one of {', '.join(PLATFORMS)}")
    return PLATFORMS[name]
