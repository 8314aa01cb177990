"""Ways to move bytes to and from a device."""
