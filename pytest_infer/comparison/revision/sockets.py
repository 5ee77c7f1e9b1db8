"""Reads from /proc which sockets of this machine listen, and where its connections lead."""

from __future__ import annotations

import socket
import struct
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from ipaddress import IPv4Address, IPv6Address, ip_address
from pathlib import Path

_TCP_ESTABLISHED, _TCP_LISTENING, _UNIX_LISTENING = "01", "0A", "00010000"


@dataclass(frozen=True)
class Address:
    """A host and its TCP port, or the path of a Unix socket, which has no port."""

    host: str
    port: int | None = None

    def __str__(self) -> str:
        if self.port is None:
            return self.host
        return f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def leads_to(self, listener: Address) -> bool:
        """True if a connection to this address arrives at a socket that listens on `listener`."""
        if self.port is None or self.port != listener.port:
            return self == listener
        bound = ip_address(listener.host)
        with suppress(OSError, ValueError):
            for family, *_, address in socket.getaddrinfo(self.host or "0.0.0.0", 0, type=socket.SOCK_STREAM):
                target = _plain(ip_address(address[0]))
                if target == bound or (target.is_unspecified and bound.is_loopback):
                    return True
                if bound.is_unspecified and _is_local(family, str(address[0])):
                    return True
        return False


def listeners() -> dict[int, Address]:
    """The address of each listening socket, by its inode."""
    found = {int(row[9]): _address(row[1]) for row in _rows("tcp", "tcp6") if row[3] == _TCP_LISTENING}
    named = (row for row in _rows("unix") if row[3] == _UNIX_LISTENING and row[7:])
    return found | {int(row[6]): Address(" ".join(row[7:])) for row in named}


def peers(inodes: set[int]) -> set[Address]:
    """Where those of these sockets lead that are TCP connections."""
    rows = _rows("tcp", "tcp6") if inodes else ()
    return {_address(row[2]) for row in rows if row[3] == _TCP_ESTABLISHED and int(row[9]) in inodes}


def _rows(*tables: str) -> Iterator[list[str]]:
    for table in tables:
        with suppress(OSError):
            lines = Path("/proc/net", table).read_text(errors="replace").splitlines()
            # The path of a Unix socket may hold a line break.
            yield from (row for row in map(str.split, lines[1:]) if row[6:] and row[0].endswith(":"))


def _address(text: str) -> Address:
    """Decodes an address, which the kernel prints as 32-bit words in this machine's byte order."""
    host, port = text.split(":")
    words = [int(host[start : start + 8], 16) for start in range(0, len(host), 8)]
    return Address(str(_plain(ip_address(struct.pack(f"={len(words)}I", *words)))), int(port, 16))


def _plain(address: IPv4Address | IPv6Address) -> IPv4Address | IPv6Address:
    return (address.ipv4_mapped or address) if isinstance(address, IPv6Address) else address


def _is_local(family: int, host: str) -> bool:
    """True for one of this machine's own addresses, since only those can be bound. It sends nothing."""
    with suppress(OSError), socket.socket(family, socket.SOCK_DGRAM) as probe:
        probe.bind((host, 0))
        return True
    return False
