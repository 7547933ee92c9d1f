"""UCX and NCCL take a network interface where Fleet's settings have an address."""

import ipaddress
import socket
from collections.abc import Mapping, Sequence
from typing import Any

from fleet.generator.errors import ModelError


def interface_of(address: str, interfaces: Mapping[str, Sequence[Any]]) -> str:
    """The interface on which a library listens at `address`. `interfaces` is as from `psutil.net_if_addrs`.

    A library takes an interface's first address of a family. For any other address it would listen on the wrong one.
    """
    wanted = ipaddress.ip_address(address)
    family = socket.AF_INET6 if wanted.version == 6 else socket.AF_INET
    for name, entries in interfaces.items():
        addresses = [ipaddress.ip_address(entry.address) for entry in entries if entry.family == family]
        if addresses[:1] == [wanted]:
            return name
    raise ModelError(f"this KV transport needs kv_transfer.host to be an interface's first address; {address} is not")
