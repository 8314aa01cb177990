"""Concurrent senders, while everything goes wrong. With --full: 1,000 changes, at the default timings."""

import random
import threading
import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor

from agentsvc.client import ApiError, Client
from agentsvc.errors import ServiceError
from tests import reference
from tests.conftest import TOKEN, eventually
from tests.faults import POISON, Faults
from tests.test_linux_recovery import TIMERS
from tests.wire import Packet

SENDERS, SERVER = 4, "203.0.113.10"
HOSTS = [POISON, *(f"240.0.{n // 8}.{n % 8 * 2}" for n in range(40)), *(f"2001:db8::{n}:1" for n in range(8))]
PACKETS = [Packet(h, "2001:db8:f::1" if ":" in h else SERVER, port=port) for h in HOSTS for port in (22, 80)]
ANCHOR, BYSTANDER = Packet("192.0.2.7", SERVER), Packet("198.51.100.7", SERVER)


def policy(name, chance):
    def sources():
        return chance.sample(HOSTS, chance.choice((1, 2, 12)))

    rules = [{"action": "deny", "source": sources()}]
    if chance.random() < 0.4:
        rules.insert(0, {"action": "permit", "source": sources(), "service": "tcp/22"})
        rules.append({"action": "deny", "source": sources(), "service": "tcp/80"})
    return {"name": name, "priority": chance.choice((50, 100, 100)), "rules": rules}


class Sender:
    """Sends each change until it is answered, and remembers what it was told."""

    def __init__(self, faults, number):
        self.faults, self.number, self.chance = faults, number, random.Random(number)
        self.api, self.acknowledged, self.errors = Client(faults.url, TOKEN, retries=0), [], Counter()

    def run(self, may_send):
        while may_send():
            name, key = f"p{self.number}-{self.chance.randrange(3)}", f"{self.number}-{self.chance.random()}"
            document = policy(name, self.chance) if self.chance.random() < 0.8 else None
            request = ("POST", "/policies") if document else ("DELETE", f"/policies/{name}")
            wait = {"wait": self.chance.choice((0, 0.5, 2))}
            if reply := self.insist(*request, wait, json=document, headers={"Idempotency-Key": key}):
                self.acknowledged.append((document, reply))

    def insist(self, *request, **body):
        for _ in range(3000):
            try:
                return self.api.call(*request, **body)
            except ServiceError as error:
                status = error.status if isinstance(error, ApiError) else None
                assert status in (None, 404, 503), error
                self.errors[status] += 1
                self.faults.met.add(status)
                if status == 404:
                    return None
            time.sleep(0.05)
        raise AssertionError("the service never answered")


def test_no_acknowledged_change_is_lost_and_every_device_ends_equal_to_the_store(everything, full):
    site, chance, done = everything, random.Random(11), threading.Event()
    with Faults(site, chance, full) as faults, ThreadPoolExecutor(SENDERS) as pool:
        api, senders = Client(faults.url, TOKEN), [Sender(faults, number) for number in range(SENDERS)]
        assert api.block([ANCHOR.source])["replies"][0]["deployment"]["status"] == "enforced"
        running = [pool.submit(sender.run, lambda: not done.is_set()) for sender in senders]
        inflicted, rebooted = Counter(), set()
        of_devices = (faults.cut, faults.hang, faults.reboot)
        kinds = (faults.refuse, faults.kill, faults.fill_disk, *of_devices)
        try:
            while not inflicted or sum(len(s.acknowledged) for s in senders) < (1000 if full else 0):
                for fault in chance.sample(kinds, len(kinds)) if full else kinds:
                    for device in chance.sample(site.devices, 3 if fault in of_devices else 1):
                        time.sleep(chance.random() * (1 if full else 0.2))
                        fault(device)
                        inflicted[fault.__name__] += 1
                        rebooted |= {device} if fault == faults.reboot else set()
                    for device in site.devices:
                        anchor, bystander = site.lab.wires[device.name].passes(ANCHOR, BYSTANDER)
                        assert bystander and (device in rebooted or not anchor), (fault, device)
                    if full and rebooted:
                        for device in rebooted:
                            eventually(lambda d=device: site.lab.wires[d.name].passes(ANCHOR) == [False], 120)
                        rebooted.clear()
                assert not any(sender.done() for sender in running), [s.result() for s in running if s.done()]
        finally:
            done.set()
        for sender in running:
            sender.result()

        stored = check_store(api, senders)
        check_devices(site, faults, api, stored)
    statuses = Counter(reply["deployment"]["status"] for s in senders for _, reply in s.acknowledged)
    errors = sum((sender.errors for sender in senders), Counter())
    print(f"{statuses.total()} changes: {dict(statuses)}; faults: {dict(inflicted)}; retries: {dict(errors)}")
    assert "internal error" not in faults.log.read_text()


def pages(api, path, key, **query):
    page = {"next": None}
    while (page := api.get(path, limit=1000, cursor=page["next"], **query)) and page["next"]:
        yield from page[key]
    yield from page[key]


def check_store(api, senders):
    """Each acknowledged change is stored exactly once, and the last is in force unless it was taken back."""
    acknowledged = [each for sender in senders for each in sender.acknowledged]
    logged = [
        (entry["policy"], entry["version"], entry["detail"]["deployment"])
        for entry in pages(api, "/audit", "entries", actor="admin")
        if entry["policy"].startswith("p")
    ]
    assert sorted(logged) == sorted(
        (r["policy"], r["version"], r["deployment"]["id"]) for _, r in acknowledged
    )
    eventually(lambda: not api.get("/deployments", status="rolling_back")["deployments"], 180)
    stored = {
        p["name"]: api.get(f"/policies/{p['name']}")["document"] for p in pages(api, "/policies", "policies")
    }
    for name, (document, reply) in {reply["policy"]: (d, reply) for d, reply in acknowledged}.items():
        taken_back = reply["deployment"]["status"] in ("failed", "rolling_back")
        assert taken_back or stored.get(name) == document
    return stored


def check_devices(site, faults, api, stored):
    packets = [*PACKETS, ANCHOR, BYSTANDER]
    wanted = [reference.passes(stored.values(), packet) for packet in packets]

    def matches(name):
        state = api.get(f"/devices/{name}")
        is_idle = not (state["error"] or state["pending"] or state["refused"])
        return is_idle and site.lab.wires[name].passes(*packets) == wanted

    for device in site.devices:
        eventually(lambda name=device.name: matches(name), 180 if faults.full else 40)
    eventually(lambda: not api.get("/deployments", status="pending")["deployments"])
    faults.stop("TERM")
    repairs = faults.log.read_text().count('"drift"')
    faults.start()  # a new login to each, and a full read that finds nothing to do
    eventually(lambda: all(state["entries"] for state in api.get("/devices")["devices"]))
    for result in api.block([ANCHOR.source], dry_run=True)["replies"][0]["deployment"]["devices"]:
        assert (result["error"], result["commands"]) == (None, [])
    api.get("/audit")
    assert faults.log.read_text().count('"drift"') == repairs
    for device in site.devices:
        if device.profile:
            assert "No Rollback" in faults.tell(device, "show archive config rollback timer")
        else:
            assert site.run(TIMERS, device.name) == ""
