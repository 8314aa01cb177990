"""Many lines at once: a file that is uploaded by SCP, checked, merged into the configuration and deleted."""

import hashlib
import logging

from agentsvc_drivers.device import Device
from agentsvc_drivers.errors import DeviceError, one_line
from agentsvc_drivers.ios.cli import Cli, error_in, refusal
from agentsvc_drivers.transports.stream import Traffic
from agentsvc_policies.ios.planner import Block, file_removal

FEWEST_LINES = 500  # an upload takes a login of its own, and three commands

log = logging.getLogger(__name__)


class Bulk:
    """For one connection. Once an upload has failed, lines are typed instead."""

    def __init__(self, device: Device, name: str) -> None:
        self._device, self._file = device, f"flash:{name}-upload.cfg"
        self._works = device.scp and device.transport == "ssh"
        self._may_delete = False
        self.traffic = Traffic()

    async def stray_file(self, cli: Cli) -> str | None:
        if self._device.transport != "ssh":
            return None
        listing = await cli.run(f"dir {self._file}")
        return self._file if "-rw" in listing and not error_in(listing) else None

    async def suits(self, cli: Cli, lines: int) -> bool:
        """Nothing is uploaded by a login that could not delete it again."""
        if self._works and lines >= FEWEST_LINES and not self._may_delete:
            error = error_in(await cli.run(file_removal(self._file)))
            self._may_delete = not error or "Error deleting" in error
            if error and not self._may_delete:
                self._give_up(error)
        return self._works and lines >= FEWEST_LINES

    async def load(self, cli: Cli, block: Block) -> bool:
        """Raises Refused for a line that the router refuses. False if none was read, so they can be typed."""
        from agentsvc_drivers.transports.ssh import upload

        data, said = "\n".join([*block.script(), "end", ""]).encode(), "the file arrived damaged"
        try:
            self.traffic = self.traffic.plus(await upload(self._device, data, self._file))
        except DeviceError as error:  # some routers hang up on a good upload, so the digest decides
            said = str(error)
        if hashlib.md5(data, usedforsecurity=False).hexdigest() in await cli.run(f"verify /md5 {self._file}"):
            said = await cli.run(f"copy {self._file} running-config")
        await cli.run(file_removal(self._file))  # if the connection is lost first, the next one finds it
        if "bytes copied" not in said:
            return self._give_up(said)
        if complaint := error_in(said, anywhere=True):  # the router went on, and still says "copied"
            before = said[: said.index(complaint)].rstrip("^ \n")
            raise refusal(before.rpartition("\n")[2].strip(), complaint)
        return True

    def _give_up(self, cause: str) -> bool:
        log.info("%s takes no upload, so lists are typed: %s", self._device.where, one_line(cause))
        self._works = False
        return False
