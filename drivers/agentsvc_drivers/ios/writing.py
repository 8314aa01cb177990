"""Writing lists to a router: a new one a chunk at a time, and a bound one entry by entry."""

import time
from collections.abc import Callable
from itertools import islice

from agentsvc_drivers.errors import Interrupted, Overflow, Refused
from agentsvc_drivers.ios import router
from agentsvc_drivers.ios.bulk import Bulk
from agentsvc_drivers.ios.cli import Cli
from agentsvc_drivers.ios.hardware import HardwareWatch
from agentsvc_policies.ios import planner
from agentsvc_policies.ios.edits import Edit
from agentsvc_policies.ios.held import Draft, ListId, Listing

FIRST_TYPED, FIRST_UPLOADED = 200, 2000  # lines of a first chunk
_CHUNK_SECONDS = 2.0  # later ones are sized to take this long, which is how long a block may have to wait
_FEWEST, _MOST = 20, 10_000


async def configure(cli: Cli, block: planner.Block) -> None:
    if block.lines:
        await cli.configure([block])


async def build(cli: Cli, bulk: Bulk, each: ListId, draft: Draft, wants_turn: Callable[[], bool]) -> None:
    """Send what the unbound list lacks, keeping `draft.sent` up to date, and read it all back."""
    if draft.sent:
        begun = Listing(draft.sent)
        await router.expect(cli, each, begun, begun.ends)
    elif await router.numbered(cli, each):
        raise Refused(f"a list named {each.name} has appeared on the router")
    await configure(cli, planner.deletion(each, unwanted := draft.unwanted()))
    for number in unwanted:
        del draft.sent[number]
    missing = draft.missing()
    waiting, left, size = iter(missing.items()), len(missing), 0
    while left:
        uploading = await bulk.suits(cli, len(missing))
        chunk = dict(islice(waiting, size or (FIRST_UPLOADED if uploading else FIRST_TYPED)))
        block, started = planner.insertion(each, chunk), time.monotonic()
        if not uploading:
            await configure(cli, block)
        elif not await bulk.load(cli, block):  # go on in chunks of a size to type
            return await build(cli, bulk, each, draft, wants_turn)
        size = min(_MOST, max(_FEWEST, int(len(chunk) * _CHUNK_SECONDS / (time.monotonic() - started))))
        draft.sent.update(chunk)
        if (left := left - len(chunk)) and wants_turn():
            raise Interrupted
    await router.expect(cli, each, draft.whole)


async def edit(cli: Cli, each: ListId, held: Listing, edit: Edit, hardware: HardwareWatch) -> None:
    """Change the router's list, and `held` with it.

    It looks first: a reload renumbers a list, and one entry in a vanished list denies all else.
    """
    if edit.renumber_by:
        await router.expect(cli, each, held, held.ends)
        await configure(cli, planner.renumbering(each, edit))
        held.renumber(edit.renumber_by)
    await router.expect(cli, each, held, {*held.ends, *edit.deletes, *edit.inserts})
    for entries in edit.insert_groups():
        await configure(cli, planner.insertion(each, entries))
    if edit.inserts:  # nothing is deleted until what replaces it is known to be there
        held.insert(edit.inserts)
        await router.expect(cli, each, held, edit.inserts)
        try:
            await hardware.expect_none(cli)
        except Overflow:
            await configure(cli, planner.deletion(each, list(reversed(edit.inserts))))
            raise
    if edit.deletes:
        await configure(cli, planner.deletion(each, edit.deletes))
        held.delete(edit.deletes)
        await router.expect(cli, each, held, {*held.ends, *edit.deletes})
