"""What counts as this machine's own address."""

import ipaddress

LOOPBACK = "127.0.0.1"


def is_loopback(host: str | None) -> bool:
    try:
        return host == "localhost" or ipaddress.ip_address(host or "").is_loopback
    except ValueError:
        return False
