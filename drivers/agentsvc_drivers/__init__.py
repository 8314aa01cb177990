"""Talking to devices: transports, one driver for each platform, CPU sampling and probes."""
