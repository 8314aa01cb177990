"""What can go wrong with a device. Each message is one line, fit to show a user."""

NOT_ASKED = "the inventory does not ask for it"


class DeviceError(Exception):
    pass


class Unreachable(DeviceError):
    """There is no working connection. Trying again may help."""


class Unusable(Unreachable):
    """The login or a prerequisite is wrong. Trying again helps only after somebody has mended it."""


class LoginRefused(Unusable):
    """Trying again soon could get the account locked."""


class Refused(DeviceError):
    """The device would not take a change, or did not hold it afterwards."""


class Drifted(Refused):
    """Somebody else has changed what we had put on the device."""


class Final(Refused):
    """Looking at the device again, and trying once more, would not help."""


class Overflow(Final):
    """The device lists the change, but says that it cannot enforce it."""


class Interrupted(Exception):
    """A long push has stopped to let another change go first. It is no failure; no packet met any of it."""


def one_line(output: str, most: int = 300) -> str:
    """The start of what a tool printed."""
    text = " ".join(output[: 4 * most].split())
    return text if len(text) <= most else f"{text[:most]}..."
