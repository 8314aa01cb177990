from contextlib import ExitStack

import pytest

from tests.router.harness import running, session


@pytest.fixture(scope="package")
def routers():
    """One router for each profile, started when it is first asked for."""
    started = {}
    with ExitStack() as stack:

        def get(profile):
            if profile not in started:
                started[profile] = stack.enter_context(running(profile=profile, minute_seconds=0.2))
            return started[profile]

        yield get


@pytest.fixture
def profile():
    return "ios15"


@pytest.fixture
def router(routers, profile):
    """A shared router. A reload afterwards discards what the test did not save."""
    router = routers(profile)
    yield router
    with session(router) as console, pytest.raises((EOFError, ConnectionError)):
        console.run("emulator reload")


@pytest.fixture
def console(router):
    with session(router) as console:
        yield console


@pytest.fixture
def tell(router):
    """Change a setting until the test ends."""
    changed = []
    with session(router) as control:

        def tell(name, value):
            changed.append(name)
            assert "%" not in control.run(f"emulator set {name} {value}").replace("%SYS", "")

        yield tell
        for name in changed:
            control.run(f"emulator set {name}")
