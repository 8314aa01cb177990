"""The console, in Chromium, against the lab."""

import re
import shutil
from contextlib import ExitStack
from unittest.mock import patch

import pytest
import requests
from playwright.sync_api import expect, sync_playwright

from agentsvc import server
from agentsvc.client import Client
from tests.conftest import ROOT, TOKEN, eventually, hosts, refusal
from tests.wire import Packet

A, B, SERVER = "192.0.2.7", "198.51.100.7", "203.0.113.10"
FROM_A = Packet(A, SERVER)
MARKUP = '<img src=x onerror="document.title=1"><script>alert(1)</script><b>&amp;</b>'

expect.set_options(timeout=20_000)


@pytest.fixture(scope="module")
def browser(lab):
    """It runs in the lab's network, beside the service."""
    if not (chromium := shutil.which("chromium")):
        pytest.skip("chromium is not on PATH")
    with ExitStack() as stack:
        with lab.entered():
            launcher = stack.enter_context(sync_playwright()).chromium
        yield stack.enter_context(launcher.launch(executable_path=chromium, args=["--disable-gpu"]))


@pytest.fixture
def visit(browser):
    """Signs in. Afterwards, no script has failed, no request has left the origin, and no URL had a token."""
    faults = []

    def visit(site, place="", token=TOKEN):
        def check(request):
            if not request.url.startswith(f"{site.url}/") or token in request.url:
                faults.append(request.url)

        page = context.new_page()
        page.on("request", check)
        page.on("pageerror", faults.append)
        page.on(
            "console", lambda m: m.type == "error" and "Failed to load" not in m.text and faults.append(m)
        )
        page.goto(f"{site.url}/#/{place}")
        expect(page.get_by_label("Token")).to_be_focused()
        page.keyboard.type(f"{token}\n")
        return page

    with browser.new_context() as context:
        yield visit
    assert faults == []


def button(within, name):
    return within.get_by_role("button", name=name, exact=True)


def rows(page, table):
    return page.get_by_role("table", name=table, exact=True).locator("tbody tr")


def go(page, name):
    page.get_by_role("navigation").get_by_role("link", name=name, exact=True).click()


def tab_to(page, target):
    expect(target).to_be_visible()
    for _ in range(40):
        page.keyboard.press("Tab")
        if target.evaluate("element => element === document.activeElement"):
            return expect(target).to_have_css("outline-style", "solid")
    pytest.fail("Tab never reaches it")


def test_block_see_the_packet_dropped_ask_why_and_unblock(nft, visit):
    nft.start().enforce({"action": "permit", "source": A, "service": "tcp/22"}, name="ssh", priority=200)
    page = visit(nft, token=nft.token("ops", "operator"))
    dialog = page.get_by_role("dialog")
    expect(rows(page, "Devices")).to_contain_text([re.compile("fw-nft.*Healthy")])

    go(page, "Block")
    page.get_by_label("Addresses").fill(A)
    button(page, "Preview block").click()
    expect(dialog).to_contain_text(re.compile(f"Planned.*Shadowed by ssh.*{A}, .*: unmatched → deny"))
    assert nft.wire.passes(FROM_A) == [True]
    button(dialog, "Block").click()
    expect(dialog.get_by_role("status")).to_contain_text("Enforced")
    assert nft.wire.passes(FROM_A) == [False]
    button(dialog, "Close").click()
    expect(rows(page, "Your blocks")).to_contain_text([re.compile(f"from:{A}.*ops(59 min|1 h)")])

    nft.client("ids").block([A])
    button(page, "Preview unblock").click()
    expect(rows(page, "Claims that remain")).to_contain_text([f"block:ids:default:from:{A}"])
    button(dialog, "Unblock").click()
    expect(dialog).to_contain_text("Other blocks on it remain")
    assert nft.wire.passes(FROM_A) == [False]
    button(dialog, "Close").click()

    go(page, "Why blocked?")
    page.keyboard.type(f"{A}\n")
    expect(rows(page, "Verdicts")).to_contain_text([f"Droppedblock:ids:default:from:{A}, rule 0"])
    button(page, f"Withdraw block:ids:default:from:{A}").click()
    dialog.get_by_role("button", name="Withdraw").click()
    expect(rows(page, "Verdicts")).not_to_contain_text(["Dropped"])
    expect(rows(page, "Claims")).to_have_text([re.compile("^ssh")])
    assert nft.wire.passes(FROM_A) == [True]

    page.keyboard.press("Escape")
    go(page, "Deployments")
    expect(rows(page, "Deployments")).to_contain_text(["withdrawal"] * 2 + ["version 1"] * 3)
    rows(page, "Deployments").get_by_role("link").first.click()
    expect(page.get_by_role("main")).to_contain_text("ChangewithdrawalOwner")


def test_by_keyboard_alone_while_updates_come(nft, visit):
    page = visit(nft.start())
    keys, dialog = page.keyboard, page.get_by_role("dialog")
    expect(page.get_by_role("heading", name="Devices")).to_be_focused()
    keys.press("Shift+Tab")
    tab_to(page, page.get_by_role("link", name="Block", exact=True))
    keys.press("Enter")
    expect(page.get_by_label("Addresses")).to_be_focused()
    keys.type(A[:5])
    nft.api.block([B])
    expect(rows(page, "Your blocks")).to_have_count(1)
    keys.type(f"{A[5:]}\n\n")  # the second Enter must not confirm
    tab_to(page, dialog.get_by_role("button", name="Block"))
    assert nft.wire.passes(FROM_A) == [True]
    keys.press("Enter")
    expect(button(dialog, "Close")).to_be_focused()
    expect(dialog.get_by_role("status")).to_contain_text("Enforced")
    assert nft.wire.passes(FROM_A) == [False]
    keys.press("Escape")
    expect(page.get_by_label("Addresses")).to_be_focused()

    withdraw = button(page, f"Withdraw block:admin:default:from:{A}")
    tab_to(page, withdraw)
    nft.api.block(["192.0.2.1"])  # its row comes before the focused one
    expect(rows(page, "Your blocks")).to_have_count(3)
    expect(withdraw).to_be_focused()
    keys.press("Enter")
    tab_to(page, dialog.get_by_role("button", name="Withdraw"))
    keys.press("Enter")
    eventually(lambda: nft.wire.passes(FROM_A) == [True])


def test_markup_shows_as_text_and_errors_in_the_words_of_the_api(nft, visit):
    nft.enforce({"action": "deny", "source": A, "comment": MARKUP}, description=MARKUP)
    page = visit(nft, "policies/test")
    expect(page.get_by_text(MARKUP, exact=True)).to_have_count(2)
    expect(page.locator("main :is(img, script, b)")).to_have_count(0)
    go(page, "Block")
    page.keyboard.type("<b>300.1.1.1\n")
    said = refusal(nft.api.block, ["<b>300.1.1.1"]).removeprefix("422 ")
    expect(page.get_by_role("dialog").get_by_role("status")).to_have_text(said)
    expect(page.get_by_role("dialog").get_by_role("button")).to_have_text(["Close"])


def test_a_viewer_pages_and_filters_but_has_no_controls_and_is_put_out_when_revoked(nft, visit):
    nft.start().api.block(hosts(60))
    page = visit(nft, "policies", "wrong-token")
    expect(page.get_by_role("alert")).to_have_text("the token is not valid")
    page.keyboard.type(f"{nft.token('guest', 'viewer')}\n")
    expect(page.get_by_text("60 active policies · Page 1")).to_be_visible()
    button(page, "Next").click()
    expect(rows(page, "Policies")).to_have_count(10)
    page.reload()
    expect(page.get_by_text("Page 2")).to_be_visible()
    page.get_by_label("Name contains").fill("240.0.0.11")
    button(page, "Filter").click()
    expect(rows(page, "Policies")).to_have_count(5)
    expect(rows(page, "Policies").get_by_role("button")).to_have_count(0)
    expect(page.get_by_role("link", name="Block", exact=True)).to_have_count(0)
    go(page, "Devices")
    expect(rows(page, "Devices")).to_have_count(1)
    expect(page.get_by_role("main").get_by_role("button")).to_have_count(0)
    nft.api.revoke("guest")
    expect(page.get_by_label("Token")).to_be_visible()
    assert "fw-nft" not in page.content() and page.evaluate("sessionStorage.length") == 0


def test_only_what_a_real_device_holds_is_shown_as_enforced(nft, visit):
    nft.start().api.call("POST", f"/devices/{nft.name}/pause")
    reply = nft.api.apply({"rules": [{"action": "deny", "source": A}]}, wait=0, confirm=60)
    page = visit(nft, f"deployments/{reply['deployment']['id']}")
    page.set_viewport_size({"width": 360, "height": 700})
    badges = page.locator("main .badge")
    expect(badges).to_have_text(["Pending", "Pending"])
    expect(page.get_by_role("figure", name="Phases")).to_contain_text("not measuredthe change is pending")
    expect(page.get_by_role("figure", name="Latency")).to_contain_text("the inventory has no probes for it")

    nft.api.call("POST", f"/devices/{nft.name}/resume")
    expect(badges).to_have_text(["Enforced", "Not confirmed", "Enforced"])
    expect(page.get_by_role("img", name=re.compile(r"Phases: accept [\d.]+ ms"))).to_be_visible()
    button(page, "Confirm").click()
    expect(badges).to_have_text(["Enforced", "Enforced"])
    assert page.evaluate("document.documentElement.scrollWidth") <= 360

    def emulated(route):
        [device] = nft.api.get("/devices")["devices"]
        route.fulfill(json={"devices": [device | {"software": "IOS 15.9 (emulated)", "instance": "north"}]})

    page.route("**/devices", emulated)
    page.reload()
    expect(badges).to_have_text(["Emulated", "Emulated"])
    go(page, "Devices")
    expect(rows(page, "Devices")).to_contain_text([re.compile("Emulated.*north")])


def test_a_lost_connection_is_shown_and_the_events_resume(nft, visit):
    page = visit(nft.start(), "policies")
    expect(button(page, "Live")).to_be_visible()
    nft.api.block([A])
    expect(rows(page, "Policies")).to_have_count(1)
    page.get_by_label("Owner").fill("half typed")
    nft.stop()
    expect(page.get_by_text("Connection lost")).to_be_visible()
    listen, port = server.listen, int(nft.url.rpartition(":")[2])
    with (
        page.expect_response("**/events") as resumed,
        patch.object(server, "listen", lambda h, _: listen(h, port)),
    ):
        nft.start().api.block([B])
    assert int(resumed.value.request.headers["last-event-id"]) > 0
    expect(rows(page, "Policies")).to_have_count(2)
    expect(page.get_by_text("Connection lost")).to_have_count(0)
    expect(page.get_by_label("Owner")).to_have_value("half typed")


def test_an_agent_may_withdraw_only_its_own_and_reads_no_log(nft, visit):
    token = nft.start().token("ids")
    nft.api.block([A])
    Client(nft.url, token).block([B])
    page = visit(nft, token=token)
    expect(rows(page, "Devices")).to_have_count(1)
    expect(page.get_by_role("main").get_by_role("button")).to_have_count(0)
    go(page, "Policies")
    withdrawals = rows(page, "Policies").get_by_role("button")
    expect(withdrawals).to_have_accessible_name(f"Withdraw block:ids:default:from:{B}")
    assert nft.events("denied") == []


def test_the_address_filter_at_the_edges_of_ranges_masks_and_families(nft):
    named = {
        "host": A,
        "range": "192.0.2.8-192.0.2.9",
        "mask": "192.0.0.9/255.255.0.255",
        "six": "::c000:207",
    }
    for name, address in named.items():
        nft.enforce({"action": "deny", "destination" if name == "range" else "source": address}, name=name)
    for address, names in {
        "192.0.2.6": [],
        A: ["host"],
        "192.0.2.8": ["range"],
        "192.0.2.9": ["mask", "range"],
        "192.0.2.10": [],
        "192.0.200.9": ["mask"],
        "192.0.2.0/29": ["host"],
        "192.0.0.7/255.255.0.255": ["host"],
        "::/64": ["six"],
        "any": sorted(named),
    }.items():
        page = nft.api.get("/policies", address=address, limit=1)
        assert ([each["name"] for each in page["policies"]], page["total"]) == (names[:1], len(names)), (
            address
        )


def test_every_file_is_served_without_a_token_under_the_policy(nft):
    nft.start(wait=False)
    folder = ROOT / "agentsvc" / "console" / "static"
    files = {f"/console/{path.relative_to(folder)}": path for path in folder.rglob("*.*")}
    for target, path in (files | {"/": folder / "index.html"}).items():
        response = requests.get(nft.url + target)
        assert response.content == path.read_bytes()
        assert response.headers["content-security-policy"].startswith(
            "default-src 'none'; script-src 'self';"
        )
    for target in ("%2e%2e/__init__.py", "pages/", "%00", "x" * 5000):
        assert requests.get(f"{nft.url}/console/{target}").status_code == 404
