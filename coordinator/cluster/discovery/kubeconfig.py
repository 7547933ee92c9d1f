"""How to reach the Kubernetes API: by a pod's service account, or by a kubeconfig."""

import base64
import os
import ssl
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import yaml

from coordinator.net.client import load_identity
from ipc.addresses import host_port

SERVICE_ACCOUNT = Path("/var/run/secrets/kubernetes.io/serviceaccount")


class KubeconfigError(Exception):
    """The message is for the operator."""


@dataclass(frozen=True)
class ApiAccess:
    server: str
    namespace: str
    tls: ssl.SSLContext
    token: str = ""
    token_file: Path | None = None

    def headers(self) -> dict[str, str]:
        # Read every time, since the kubelet replaces a token well before it expires.
        token = self.token_file.read_text().strip() if self.token_file else self.token
        return {"authorization": f"Bearer {token}"} if token else {}


def find_access(kubeconfig: str | None, environment: Mapping[str, str], account: Path = SERVICE_ACCOUNT) -> ApiAccess:
    if not kubeconfig and (host := environment.get("KUBERNETES_SERVICE_HOST")):
        try:
            return ApiAccess(
                f"https://{host_port(host, int(environment.get('KUBERNETES_SERVICE_PORT', 443)))}",
                (account / "namespace").read_text().strip(),
                _trusting((account / "ca.crt").read_bytes()),
                token_file=account / "token",
            )
        except (OSError, ValueError) as error:
            raise KubeconfigError(f"this pod's service account cannot be read in {account}: {error}") from None
    path = Path(kubeconfig or environment.get("KUBECONFIG", "").partition(os.pathsep)[0] or "~/.kube/config")
    try:
        return _read(path.expanduser())
    except OSError as error:
        cause = f"{error.filename}: {error.strerror}" if error.filename else f"a certificate is unusable ({error})"
    except yaml.YAMLError:  # Its message would quote the file, which holds credentials.
        cause = "it is not YAML"
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        cause = str(error) if type(error) is ValueError else "it has no complete current context"
    raise KubeconfigError(f"cannot use the kubeconfig {path}: {cause}")


def _trusting(authority: bytes) -> ssl.SSLContext:
    """Trusts that PEM certificate or, if it is empty, the system's authorities."""
    tls = ssl.create_default_context(cadata=authority.decode() or None)
    # Python 3.13 sets this flag, and then refuses older clusters' authorities, which kubectl accepts.
    tls.verify_flags &= ~ssl.VERIFY_X509_STRICT
    return tls


def _read(path: Path) -> ApiAccess:
    config = yaml.safe_load(path.read_text())

    def named(kind: str, name: str) -> dict[str, Any]:
        return dict({entry["name"]: entry[kind] for entry in config[f"{kind}s"]}[name])

    def pem(section: dict[str, Any], key: str) -> bytes:
        if inline := section.get(f"{key}-data"):
            return base64.b64decode(inline)
        return (path.parent / section[key]).read_bytes() if section.get(key) else b""

    context = named("context", config["current-context"])
    cluster = named("cluster", context["cluster"])
    user = named("user", context["user"]) if context.get("user") else {}
    if user.get("exec") or user.get("auth-provider"):
        raise ValueError("Fleet runs no credential plug-in; give it a token, a tokenFile or a client certificate")
    tls = _trusting(pem(cluster, "certificate-authority"))
    if cluster.get("insecure-skip-tls-verify"):
        tls.check_hostname = False
        tls.verify_mode = ssl.CERT_NONE
    if certificate := pem(user, "client-certificate"):
        load_identity(tls, certificate + b"\n" + pem(user, "client-key"))
    token_file = path.parent / user["tokenFile"] if user.get("tokenFile") else None
    namespace = context.get("namespace") or "default"
    return ApiAccess(cluster["server"].rstrip("/"), namespace, tls, user.get("token", ""), token_file)
