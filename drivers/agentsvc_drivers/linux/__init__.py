"""The driver for Linux firewalls, over one persistent shell."""
