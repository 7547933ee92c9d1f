"""Engine addresses as people type them."""

import ipaddress
import re
from typing import NamedTuple
from urllib.parse import urlsplit

_MAX_PORTS = 1024
_ADDRESS = re.compile(
    r"(?:(?P<scheme>[A-Za-z][A-Za-z0-9+.-]*)://)?(?P<host>\[[^\]/]*\]|[^:/\[\]]*)(?::(?P<ports>[^/]*))?(?P<path>/.*)?"
)
_HOST_NAME = re.compile(r"[a-z0-9_]([a-z0-9_.-]*[a-z0-9_.])?")
_DEFAULT_PORTS = {"http": 80, "https": 443}


class AddressError(ValueError):
    """The text is not a valid address. The message says why, and holds no credentials."""


class Address(NamedTuple):
    """A base URL and, apart from it, a DP rank: `URL@rank` must never reach a URL parser."""

    url: str
    dp_rank: int | None = None

    @property
    def name(self) -> str:
        """The default id of the worker at this address."""
        bare = self.url.partition("://")[2]
        return bare if self.dp_rank is None else f"{bare}@{self.dp_rank}"

    @property
    def identity(self) -> "Address":
        """Equal for two spellings of one loopback address."""
        return self._replace(url=self.url.replace("://localhost:", "://127.0.0.1:", 1))


class Endpoint(NamedTuple):
    """The parts of a normalised base URL. `host` has no brackets."""

    tls: bool
    host: str
    port: int
    prefix: str

    @classmethod
    def of(cls, url: str) -> "Endpoint":
        parts = urlsplit(url)
        return cls(
            parts.scheme == "https", parts.hostname or "", parts.port or _DEFAULT_PORTS[parts.scheme], parts.path
        )

    @property
    def authority(self) -> str:
        return host_port(self.host, self.port)


def host_port(host: str, port: int) -> str:
    return f"[{host}]:{port}" if ":" in host else f"{host}:{port}"


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host.strip("[]")).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def parse_addresses(text: str) -> list[Address]:
    """Expands `host:8300-8307`, `host:8300,8301` and `URL@2` to `scheme://host:port[/prefix]` and a rank."""
    try:
        return _parse(text.strip())
    except AddressError as error:
        shown = re.sub(r"[^/]*@(?!\d+/?$)", "***@", text.strip())
        raise AddressError(f"{shown!r} is not an engine address: {error}") from None


def _parse(text: str) -> list[Address]:
    rank = None
    if ranked := re.fullmatch(r"(.*)@([0-9]{1,6})/?", text):
        text = ranked[1]
        rank = int(ranked[2])
    if "@" in text:
        raise AddressError("'@' is followed only by a DP rank; give credentials as api_key")
    if "?" in text or "#" in text:
        raise AddressError("it must have no query or fragment")
    match = _ADDRESS.fullmatch(text)
    if not match or ":" in (match["ports"] or ""):
        raise AddressError("write it as http://host:port, with an IPv6 host in brackets")
    scheme = (match["scheme"] or "http").lower()
    if scheme not in _DEFAULT_PORTS:
        raise AddressError(f"the scheme must be http or https, not {scheme}")
    host = _host(match["host"])
    prefix = _prefix(match["path"] or "")
    ports = [_DEFAULT_PORTS[scheme]] if match["ports"] is None else _ports(match["ports"])
    return [Address(f"{scheme}://{host_port(host, port)}{prefix}", rank) for port in ports]


def _host(text: str) -> str:
    if not text:
        raise AddressError("the host is missing")
    if text.isdigit():
        raise AddressError(f"the host is missing; for a port on this machine write 127.0.0.1:{text}")
    try:
        if text.startswith("["):
            return ipaddress.IPv6Address(text[1:-1]).compressed
        host = text.lower().encode("idna").decode()
    except ValueError:
        host = ""
    if not _HOST_NAME.fullmatch(host):
        raise AddressError(f"{text!r} is not a host name or IP address")
    return host


def _prefix(path: str) -> str:
    if not re.fullmatch(r"[!-~]*", path):
        raise AddressError("the path must be percent-encoded, with no spaces")
    return re.sub(r"/v1(/chat/completions|/completions|/models)?$", "", path.rstrip("/"))


def _ports(text: str) -> list[int]:
    ports: list[int] = []
    for item in text.split(","):
        span = re.fullmatch(r"\s*([0-9]{1,9})\s*(?:-\s*([0-9]{1,9})\s*)?", item)
        if not span:
            raise AddressError(f"{item!r} is not a port or a range of ports such as 8300-8307")
        first = int(span[1])
        last = int(span[2] or span[1])
        if not 1 <= first <= last <= 65535:
            raise AddressError(f"{item.strip()} must lie between 1 and 65535, the lower port first")
        ports += range(first, last + 1)
        if len(ports) > _MAX_PORTS:
            raise AddressError(f"it names more than {_MAX_PORTS} ports")
    return ports
