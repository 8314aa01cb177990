import re

import pytest

from tests.router.harness import Console, recording, running, session


def test_telnet_login(router):
    with Console(router) as console:
        greeting = console.exchange("", "Username: ")
        assert greeting.encode("latin-1").startswith(bytes.fromhex("FFFB01FFFB03FFFD18FFFD1F"))
        assert "% Login invalid" in console.exchange("lab\r\nwrong\r\n", "invalid.*\n.*\nUsername: ")
        assert console.exchange("lab\r\0lab\r\n").endswith("Password: \r\n\r\nRouter>")
        for key in "show privilege":
            assert console.exchange(key, ".") == key
        assert "level is 1" in console.exchange("\r")
        assert "% Invalid input" in console.run("configure terminal")
        assert "% Bad secrets" in console.exchange("enable\ra\rb\rc\r")


@pytest.mark.parametrize(
    ("line", "answer"),
    [
        ("show verx", " " * 15 + "^\n% Invalid input detected at '^' marker.\n\n"),
        ("show ip", "% Incomplete command.\n\n"),
        ("sh i", '% Ambiguous command:  "sh i"\n'),
        ("bogus", "% Unknown command or computer name, or unable to find computer address\n"),
        ("show vx\bersion | include ^Configuration", "Configuration register is 0x2102\n"),
    ],
)
def test_answers(console, line, answer):
    assert console.run(line) == answer


def test_help_interrupts_a_line_and_runs_nothing(console):
    console.exchange("conf t\rip access-list extended A\r", "nacl.#")
    assert "LINE" in console.exchange("remark why?", "#remark why$")
    assert "<cr>" in console.exchange("\x15permit ip any any ?", "#permit ip any any $")
    console.exchange("\x03")
    assert console.run("show running-config | section list") == "ip access-list extended A\n"


def test_a_global_command_leaves_the_submode(console):
    console.exchange("conf t\rip access-list extended A\r", "nacl.#")
    assert console.exchange("nonsense\r").endswith("Router(config-ext-nacl)#")
    assert console.exchange("do show privilege\r").endswith("15\r\nRouter(config-ext-nacl)#")
    assert console.exchange(f"hostname {'r' * 30}\r").endswith(f"\n{'r' * 20}(config)#")
    assert console.exchange("\x1a").endswith(f"\n{'r' * 30}#")
    assert "%SYS-5-CONFIG_I: Configured from console by lab on vty" in console.run("show logging")


def test_a_long_line_scrolls_as_recorded(console):
    recorded = recording("echo__long_line_scrolled.raw").replace("\b \b", "\b\b")
    console.exchange("terminal width 80\rconf t\ripv6 access-list A\r", "acl.#")
    assert console.exchange("police 10000000 conform-action transmit exceed-action drop\r").startswith(
        recorded
    )


def test_the_pager(console, tell):
    console.run("terminal length 5")
    tell("ignore_terminal", "true")
    console.run("terminal length 0")
    assert console.exchange("show running-config\r", " --More-- ").count("\n") == 5
    assert console.exchange(" ", " --More-- ").count("\n") == 4
    assert console.exchange("\r", " --More-- ").count("\n") == 1
    assert console.exchange("q", "Router#").count("\n") == 0


def test_connections_are_listed(router, console):
    port = console.socket.getsockname()[1]
    assert re.search(
        rf"127.0.0.1.{router.telnet_port} +127.0.0.1.{port} +ESTAB", console.run("show tcp brief")
    )
    assert re.search(r"^\* +\d+ vty \d+ +lab +idle +00:00:00 127.0.0.1$", console.run("show users"), re.M)
    assert re.match(r"CPU utilization for five seconds: \d+%/0%; one minute", console.run("show proc cpu"))


def test_refused_and_dropped_lines(console, tell):
    tell("refuse", "eq 2$")
    tell("drop", "eq 3$")
    console.run("conf t")
    answers = [console.run(f"access-list 100 deny tcp any any eq {port}") for port in (1, 2, 3)]
    assert ["% Invalid" in answer for answer in answers] == [False, True, False]
    assert console.run("do show access-lists | include deny") == "    10 deny tcp any any eq 1\n"
    assert "% Bad value" in console.run("do emulator set refuse (")


def test_a_cut_connection_keeps_the_lines_before_it(router, console, tell):
    tell("cut_after", 2)
    with pytest.raises((EOFError, ConnectionError)):
        console.configure(*(f"access-list {number} permit any" for number in (1, 2, 3)))
    with session(router) as again:
        assert again.run("show access-lists").count("permit") == 2


def test_a_hang(console, tell):
    tell("hang", "version")
    console.exchange("show version\r", "version\r\n")
    console.socket.settimeout(0.1)
    with pytest.raises(TimeoutError):
        console.run("show privilege")


def test_a_full_tcam_is_only_logged(console, tell):
    tell("tcam_entries", 1)
    console.configure("access-list 1 deny 10.0.0.1", "interface Gi0/0", "ip access-group 1 in")
    assert "UNLOADED" not in console.run("show logging")
    console.configure("access-list 1 permit any")
    assert console.run("show logging").count("%ACL_ERRMSG-4-UNLOADED") == 1


def test_an_awkward_terminal(router, tell):
    for name, value in (
        ("banner", r"####\nHello"),
        ("byte_writes", "on"),
        ("line_cost_ms", 1),
        ("syslog_every", 1),
    ):
        tell(name, value)
    with Console(router) as console:
        assert "\r\n####\r\nHello\r\n" in console.exchange("lab\rlab\r", "Router>")
        assert "%SYS-5-" in console.run("show privilege")


def test_a_reload_keeps_only_what_was_saved_and_lines_are_limited():
    with running(extra_config="ip access-list extended A\n 5 permit ip any any", vty_lines=1) as router:
        with session(router) as console:
            with Console(router) as second, pytest.raises((EOFError, ConnectionError)):
                second.log_in()
            console.configure("access-list 1 permit any")
            assert "[OK]" in console.run("write memory")
            console.configure("access-list 2 permit any")
            with pytest.raises((EOFError, ConnectionError)):
                console.run("emulator reload")
        with session(router) as console:
            assert console.run("show access-lists") == (
                "Standard IP access list 1\n    10 permit any\n"
                "Extended IP access list A\n    10 permit ip any any\n"
            )
