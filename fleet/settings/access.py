"""API keys, the admin token and TLS files, read and checked before any child depends on them."""

import hashlib
import re
import ssl
from pathlib import Path

from msgspec.structs import replace

from fleet.schema.convert import convert
from fleet.schema.settings import KeyEntry, Settings
from fleet.schema.tree import ConfigNode, SettingsError
from fleet.settings.yaml_file import parse_yaml, read_text


def resolve_access(settings: Settings, tree: ConfigNode, variables: set[str]) -> Settings:
    """Brings the secrets in from their files, and gives every key a name. `variables` is as for `convert`."""
    _check_tls(settings, tree.find("http", "tls_cert"))
    return replace(settings, api_keys=_keys(settings, tree, variables), admin_token=_admin_token(settings, tree))


def header_safe(secret: str, node: ConfigNode, what: str) -> str:
    if not re.fullmatch(r"[!-~]+", secret := secret.strip()):
        raise node.error(f"{what} must be printable ASCII with no spaces, and not empty")
    return secret


def check_ca_file(path: str, node: ConfigNode) -> None:
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_CLIENT).load_verify_locations(path)
    except OSError as error:
        cause = "it holds no PEM certificate" if isinstance(error, ssl.SSLError) else error.strerror
        raise node.error(f"cannot use {path}: {cause}") from None


def _keys(settings: Settings, tree: ConfigNode, variables: set[str]) -> tuple[KeyEntry, ...]:
    found = [(entry, tree.find("api_keys", index)) for index, entry in enumerate(settings.api_keys)]
    if settings.api_keys_file:
        nodes = _key_file(Path(settings.api_keys_file))
        found += [(convert(node, KeyEntry, "a key", variables), node) for node in nodes]
    keys: dict[str, KeyEntry] = {}
    by_name: dict[str, KeyEntry] = {}
    for entry, node in found:
        secret = header_safe(entry.key, node, "an API key")
        entry = replace(entry, key=secret, name=entry.name or _name_of(secret))
        if keys.setdefault(secret, entry) != entry:
            raise node.error("this API key is listed twice, with different names or limits")
        # Two secrets may share a name, which is how a key is rotated without losing its stored responses.
        if replace(by_name.setdefault(str(entry.name), entry), key=secret, expires=entry.expires) != entry:
            raise node.error(f"the keys named {entry.name} must have the same limits")
    return tuple(keys.values())


def _name_of(secret: str) -> str:
    """A stable name for a key. The hash is slow, so that a name in a log does not help to guess a weak key."""
    return "key-" + hashlib.pbkdf2_hmac("sha256", secret.encode(), b"fleet key name", 2000).hex()[:12]


def _key_file(path: Path) -> list[ConfigNode]:
    text = read_text(path, str(path))
    lines = [(number, line.partition(" #")[0].strip()) for number, line in enumerate(text.split("\n"), 1)]
    lines = [(number, line) for number, line in lines if line and not line.startswith("#")]
    if lines and re.match(r"-\s|---$|\[", lines[0][1]):
        listed = parse_yaml(text, str(path), path.parent).value
        nodes = listed if isinstance(listed, list) else []
    else:
        nodes = [ConfigNode(line, f"{path}:{number}", path.parent) for number, line in lines]
    if not nodes:
        raise SettingsError(f"{path} holds no API key; to serve without keys, unset api_keys_file")
    return nodes


def _admin_token(settings: Settings, tree: ConfigNode) -> str | None:
    if settings.admin_token_file:
        node = tree.find("admin_token_file")
        if settings.admin_token is not None:
            raise node.error(f"admin_token is set too, at {tree.find('admin_token').where}; keep one of them")
        text = read_text(Path(settings.admin_token_file), settings.admin_token_file)
        return header_safe(text, node, f"the token in {settings.admin_token_file}")
    if settings.admin_token is None:
        return None
    return header_safe(settings.admin_token, tree.find("admin_token"), "admin_token")


def _check_tls(settings: Settings, node: ConfigNode) -> None:
    cert = settings.http.tls_cert
    key = settings.http.tls_key
    if cert is None:
        if key:
            raise node.error("http.tls_key needs http.tls_cert")
        return
    check_key_pair(cert, key, node)


def check_key_pair(cert: str, key: str | None, node: ConfigNode) -> None:
    def refuse_password() -> str:
        raise node.error(f"the TLS key in {key or cert} is encrypted; Fleet needs one with no passphrase")

    for path in filter(None, (cert, key)):
        try:
            Path(path).open("rb").close()
        except OSError as error:
            raise node.error(f"cannot read {path}: {error.strerror}") from None
    try:
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(cert, key, refuse_password)
    except ssl.SSLError as error:
        if error.reason in ("KEY_VALUES_MISMATCH", "NO_CERTIFICATE_ASSIGNED"):
            raise node.error(f"the key in {key or cert} does not belong to the certificate {cert}") from None
        raise node.error(f"{cert} must be a PEM certificate chain, with its PEM key in {key or 'it'}") from None
