"""How quick the console is with 100,000 policies, and while 10,000 more arrive.

As root, with the dev extra and chromium: python benchmarks/console_load.py
"""

import json
import shutil
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from tempfile import gettempdir

from playwright.sync_api import Page, sync_playwright

from agentsvc.client import Client
from peers.rig import OURS, rig_for
from peers.trial import Trial

POLICIES, BURST = 100_000, 10_000
TRIAL = Trial("linux_nftables", "hosts", Path(gettempdir()))
ADDRESSES = TRIAL.addresses(POLICIES + BURST)


def fill(client: Client, start: int, count: int, step: int) -> None:
    for first in range(start, start + count, step):
        client.block(ADDRESSES[first : first + step])


def timed(name: str, work: Callable[[], object], times: int = 5) -> None:
    taken = []
    for _ in range(times):
        start = time.perf_counter()
        work()
        taken.append((time.perf_counter() - start) * 1000)
    print(f"{name}: median {statistics.median(taken):.0f} ms, slowest {max(taken):.0f} ms", flush=True)


def see(page: Page, text: str) -> None:
    page.wait_for_function("text => document.body.textContent.includes(text)", arg=text)


def turn(page: Page) -> None:
    number = int(page.get_by_text("· Page").inner_text().split()[-1])
    page.keyboard.press("Enter")
    see(page, f"Page {number + 1}")


def measure_api(client: Client) -> None:
    one = ADDRESSES[0]
    for query in ({}, {"owner": "admin"}, {"device": OURS}, {"search": one}, {"address": one}):
        timed(f"GET /policies {json.dumps(query)}", partial(client.get, "/policies", limit=50, **query))
    for query in ({}, {"status": "failed"}):
        timed(f"GET /deployments {json.dumps(query)}", partial(client.get, "/deployments", limit=25, **query))


def measure_console(page: Page, client: Client) -> None:
    see(page, f"{POLICIES:,} active")
    page.get_by_role("button", name="Next").focus()
    timed("Next page", partial(turn, page))

    asked: list[str] = []
    page.on("request", lambda request: asked.append(request.url))
    with ThreadPoolExecutor() as pool:
        start, burst = time.perf_counter(), pool.submit(fill, client, POLICIES, BURST, 100)
        timed("Next page, in the burst", partial(turn, page))
        burst.result()
    seconds = time.perf_counter() - start
    timed("The last of the burst shows", partial(see, page, f"{POLICIES + BURST:,} active"), 1)
    print(f"The burst: {2 * BURST / seconds:,.0f} events/s for {seconds:.1f} s, and {len(asked)} requests")

    page.get_by_role("link", name="Why blocked?").click()
    page.get_by_label("Address").fill(ADDRESSES[0])
    page.keyboard.press("Enter")
    timed("Why: the claims", partial(see, page, "Claims on"), 1)
    timed("Why: then the deciding rules", partial(see, page, "Worked out"), 1)
    page.get_by_role("link", name="Block", exact=True).click()
    page.get_by_label("Addresses").fill("192.0.2.7")
    page.keyboard.press("Enter")
    timed("The preview of a block", partial(see, page, "Planned"), 1)
    page.keyboard.press("Escape")
    page.get_by_role("button", name="Preview block").click()
    page.get_by_role("button", name="without the preview").click()
    timed("A block that does not wait for it", partial(see, page, "Enforced"), 1)


def main() -> None:
    with rig_for(TRIAL, OURS) as rig, sync_playwright() as playwright:
        url, token, _ = rig.serve(OURS)
        client = Client(url, token)
        timed("Filling the store", partial(fill, client, 0, POLICIES, 1000), 1)
        measure_api(client)
        page = playwright.chromium.launch(executable_path=shutil.which("chromium")).new_page()
        page.goto(f"{url}/#/policies")
        page.get_by_label("Token").fill(token)
        page.keyboard.press("Enter")
        measure_console(page, client)


if __name__ == "__main__":
    main()
