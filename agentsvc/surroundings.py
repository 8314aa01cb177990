"""What all the devices of a service share."""

from typing import NamedTuple

from agentsvc.peers import Peers
from agentsvc.store.journal import Journal
from agentsvc.turnstile import Turnstile
from agentsvc_drivers.driver import Scope
from agentsvc_drivers.probes import Prober


class Surroundings(NamedTuple):
    journal: Journal
    peers: Peers
    prober: Prober
    scope: Scope
    take_over: bool
    turnstile: Turnstile
