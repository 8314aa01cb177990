import re

import pytest
import requests

COMMANDSET = (
    '! COMMANDSET VERSION="1.0"\n! OPTIONS BEGIN\n! MODE="{}"\n! OPTIONS END\n{}\n! END\n! COMMANDSET END\n'
)


@pytest.fixture
def web(router):
    with requests.Session() as client:
        client.auth, client.trust_env = ("lab", "lab"), False

        def request(path, data=None, **options):
            url = f"http://{router.host}:{router.http_port}{path}"
            return client.request("POST" if data else "GET", url, data=data, timeout=10, **options)

        yield request


def test_a_wrong_password(web):
    reply = web("/level/15/exec/-/show/version/CR", auth=("lab", "wrong"))
    assert (reply.status_code, reply.headers["Server"]) == (401, "cisco-IOS")


def test_classic_forms(web, console):
    post = "/level/15/exec/-/configure/http"
    for reply in (
        web("/level/15/configure/-/access-list/101/deny/ip/any/any/CR"),
        web("/level/15/ipenacl/A/-/permit/tcp/any/any/eq/80/CR"),
        web("/level/15/interface/GigabitEthernet0%2F1/-/ip/access-group/A/in/CR"),
        web(post, {"command": "remark 1/2", "command_url": "/level/15/ipenacl/A/-"}),
    ):
        assert "<PRE>\r\n</PRE><HR>\r\ncommand completed." in reply.text
    assert console.run("show running-config | section access-") == (
        " ip access-group A in\naccess-list 101 deny   ip any any\n"
        "ip access-list extended A\n permit tcp any any eq www\n remark 1/2\n"
    )
    assert "&#34;flash:" in web("/level/15/exec/-/show/version/CR").text
    refused = web("/level/15/configure/-/nonsense/CR")
    assert refused.ok and "% Invalid input" in refused.text
    assert web("/get_csrf").status_code == web("/ios_web_exec/commandset", "x").status_code == 404


def test_connections_are_kept_alive_and_listed(router, web):
    pages = [web("/level/15/exec/-/show/tcp/brief/CR").text for _ in range(2)]
    first, second = (re.findall(rf"\.{router.http_port} +(\S+)", page)[-1] for page in pages)
    assert first == second


@pytest.mark.parametrize("profile", ["iosxe17"])
def test_commandset(web):
    body = COMMANDSET.format(1, "ipv6 access-list B\nnonsense\npermit ipv6 2001:2::/48 any")
    assert web("/ios_web_exec/commandset", body).status_code == 403
    token = {"X-Csrf-Token": web("/get_csrf").text}
    reply = web("/ios_web_exec/commandset", body, headers=token).text
    assert re.findall(r'PARSE_ERROR="(\d)"', reply) == ["0", "2", "0"]
    reply = web("/ios_web_exec/commandset", COMMANDSET.format(0, "show ipv6 access-list"), headers=token).text
    assert "    permit ipv6 2001:2::/48 any sequence 10\r\n! OUTPUT END" in reply
