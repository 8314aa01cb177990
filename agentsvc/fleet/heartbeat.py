"""Renewing the lease from a thread, so that an instance that is merely busy keeps its devices."""

import threading
import time
from contextlib import closing, suppress

from sqlalchemy import URL

from agentsvc.errors import StoreError
from agentsvc.fleet.leases import LEASE_SECONDS, session_name, show_life
from agentsvc.peers import Peers
from agentsvc.store.database import Database

BEAT_SECONDS = 0.4
_HUNG_SECONDS = 20  # an event loop that has not come round for this long is not merely busy


class Heartbeat:
    """It only lengthens a lease that has not run out. After that, the event loop must look again."""

    def __init__(self, url: URL, peers: Peers) -> None:
        self._database, self._peers = Database(url, session_name(peers.id)), peers
        self._stopped, self._thread = threading.Event(), threading.Thread(target=self._run, name="heartbeat")
        self.loop_seen_at = time.monotonic()
        self._thread.start()

    def stop(self) -> None:
        self._stopped.set()
        self._thread.join()

    def _run(self) -> None:
        with closing(self._database):
            while not self._stopped.wait(BEAT_SECONDS):
                started = time.monotonic()
                with suppress(StoreError):
                    is_well = self._peers.may_drive and started < self.loop_seen_at + _HUNG_SECONDS
                    if is_well and show_life(self._database, self._peers.id) and self._peers.may_drive:
                        self._peers.lease_ends = started + LEASE_SECONDS
