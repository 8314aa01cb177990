"""Stock clients drive the router."""

import json
import subprocess
import sys

import asyncssh
import napalm
import netmiko
import pytest
import requests
import scrapli
from napalm.base.exceptions import MergeConfigException

from tests.router.harness import running

LOGIN = {"username": "lab", "password": "lab"}
LIST = ["ip access-list extended A", " deny tcp any any eq 23"]
SHOWN = "Extended IP access list A\n    10 deny tcp any any eq telnet"


def ssh(router, **options):
    trusted = ([asyncssh.import_public_key(router.ssh_public_key)], [], [])
    return asyncssh.connect(
        router.host, router.ssh_port, known_hosts=trusted, config=None, client_keys=None, **LOGIN, **options
    )


@pytest.mark.parametrize(("kind", "port"), [("cisco_ios", "ssh_port"), ("cisco_ios_telnet", "telnet_port")])
def test_netmiko(router, kind, port):
    with netmiko.ConnectHandler(
        device_type=kind, host=router.host, port=getattr(router, port), secret="lab", **LOGIN
    ) as device:
        device.enable()
        device.send_config_set(LIST)
        assert device.send_command("show ip access-lists").strip() == SHOWN


def test_napalm():
    with running() as router:
        options = {"port": router.ssh_port, "secret": "lab"}
        with napalm.get_network_driver("ios")(router.host, optional_args=options, **LOGIN) as device:

            def lists():
                return device.cli(["show access-lists"])["show access-lists"]

            device.load_merge_candidate(config="\n".join([*LIST, "end"]))
            assert device.compare_config().splitlines() == [f"+{line}" for line in LIST]
            device.commit_config()
            assert lists() == SHOWN
            device.rollback()
            assert lists() == ""
            device.commit_config(revert_in=60)
            device.confirm_commit()
            assert not device.has_pending_commit()
            device.load_merge_candidate(config="access-list 1 permit any\nnonsense\nend\n")
            with pytest.raises(MergeConfigException):
                device.commit_config()
            device.discard_config()
            assert (lists(), device.compare_config()) == (SHOWN, "")


@pytest.mark.parametrize("profile", ["iosxe17"])
@pytest.mark.parametrize(
    ("transport", "port"),
    [(scrapli.TransportSsh2Options, "ssh_port"), (scrapli.TransportTelnetOptions, "telnet_port")],
)
def test_scrapli(router, transport, port):
    with scrapli.Cli(
        router.host,
        port=getattr(router, port),
        definition_file_or_name="cisco_iosxe",
        auth_options=scrapli.AuthOptions(lookups=[scrapli.LookupKeyValue("enable", "lab")], **LOGIN),
        transport_options=transport(),
    ) as device:
        assert not device.send_inputs([line.strip() for line in LIST], requested_mode="configuration").failed
        assert device.send_input("show ip access-lists A").result.strip() == SHOWN


async def test_ssh_runs_one_command_a_connection_and_always_exits_0(router):
    async with ssh(router) as connection:
        done = await connection.run("show nonsense")
        assert (done.exit_status, done.stdout.strip()) == (0, 'Line has invalid autocommand "show nonsense"')
        with pytest.raises(asyncssh.ChannelOpenError):
            await connection.run("show version")


async def test_legacy_ssh_offers_only_sha1():
    with running(legacy_ssh=True) as router:
        for modern in ({"kex_algs": ["curve25519-sha256"]}, {"server_host_key_algs": ["rsa-sha2-256"]}):
            with pytest.raises((asyncssh.Error, ConnectionError)):
                await ssh(router, **modern)
        async with ssh(
            router, kex_algs=["diffie-hellman-group14-sha1"], server_host_key_algs=["ssh-rsa"]
        ) as old:
            assert "Version 15.9" in (await old.run("show version")).stdout


def test_the_command_with_a_host_key_and_a_pinned_certificate(tmp_path):
    key, certificate = asyncssh.generate_private_key("ssh-ed25519"), tmp_path / "cert.pem"
    key.write_private_key(tmp_path / "key")
    options = ["--json", "--https-port", "0", "--cert-file", certificate, "--host-key", tmp_path / "key"]
    command = [sys.executable, "-m", "agentsvc", "lab", "router", *options]
    with subprocess.Popen(command, stdout=subprocess.PIPE) as process, requests.Session() as web:
        try:
            ready = json.loads(process.stdout.readline())
            assert ready["ssh_public_key"] == key.export_public_key().decode().strip()
            web.trust_env = False
            url = f"https://127.0.0.1:{ready['https_port']}/level/15/exec/-/show/privilege/CR"
            assert "level is 15" in web.get(url, auth=("lab", "lab"), verify=certificate, timeout=10).text
        finally:
            process.terminate()
    assert process.returncode == 0
