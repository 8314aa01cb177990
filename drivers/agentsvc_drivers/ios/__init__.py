"""The driver for Cisco IOS and IOS-XE routers."""
