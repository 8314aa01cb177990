"""Several instances on one database, each in a process of its own."""

import json
import os
import signal
import subprocess
import sys

from agentsvc.client import Client
from tests.conftest import TOKEN, eventually


class Instances:
    def __init__(self, site, names="abc"):
        self.site, self.names, self.log = site, names, site.folder / "instances.log"
        self.processes, self.urls = {}, {}

    def __enter__(self):
        try:
            self.start(*self.names)
        except BaseException:  # or those that did start would go on driving the lab's devices
            self.__exit__()
            raise
        return self

    def __exit__(self, *_):
        for name in list(self.processes):
            self.kill(name)

    def start(self, *names):
        """Each listens on the port that it had before."""
        inventory = self.site.inventory()
        for name in names:
            port = self.urls.get(name, ":0").rpartition(":")[2]
            options = ["--inventory", inventory, "--database", self.site.database, "--instance", name]
            with self.log.open("a") as log:
                self.processes[name] = subprocess.Popen(
                    [sys.executable, "-m", "agentsvc", "serve", *options, "--port", port, "--json"],
                    env=os.environ | {"AGENTSVC_ADMIN_TOKEN": TOKEN},
                    stdout=subprocess.PIPE,
                    stderr=log,
                )
        for name in names:
            self.urls[name] = json.loads(self.processes[name].stdout.readline() or self.log.read_text())[
                "url"
            ]

    def kill(self, name):
        process = self.processes.pop(name)
        process.kill()
        process.communicate()

    def pause(self, name):
        self.processes[name].send_signal(signal.SIGSTOP)

    def wake(self, name):
        self.processes[name].send_signal(signal.SIGCONT)

    def client(self, name):
        return Client(self.urls[name], TOKEN, retries=0)

    def drivers(self, asked):
        """For each device, the instance that is logged in to it, or None."""
        devices = self.client(asked).get("/devices")["devices"]
        return {device["name"]: device["instance"] if device["reachable"] else None for device in devices}

    def settled(self, asked):
        def is_settled():
            live = [each for each in self.client(asked).get("/instances")["instances"] if each["live"]]
            are_able = len(live) == len(self.processes) and not any(each["cannot_reach"] for each in live)
            return are_able and all((drivers := self.drivers(asked)).values()) and drivers

        return eventually(is_settled, 60)
