"""The `cluster` section: its URLs and secret, and the rule that nothing unauthenticated listens beyond loopback."""

import ipaddress
import os
import re
from pathlib import Path

from msgspec.structs import replace

from fleet.schema.settings import Settings
from fleet.schema.tree import ConfigNode
from fleet.schema.workers import EngineCommand
from fleet.settings.access import check_ca_file, check_key_pair
from fleet.settings.yaml_file import read_text
from ipc.addresses import AddressError, Endpoint, is_loopback, parse_addresses
from ipc.settings.cluster import REGISTRATION_PATHS, ClusterSettings, LinkSettings
from ipc.workers import WorkerSpec

WILDCARDS = ("0.0.0.0", "::")
_ETCD_PORT = 2379
_MIN_SECRET = 16
# What makes an engine require a key. The flag is vLLM's, SGLang's and llama.cpp's, and matches `--api-key-file` too.
_KEY_FLAG = re.compile(r"--api[-_]key")
_KEY_VARIABLES = {"vllm": "VLLM_API_KEY", "llamacpp": "LLAMA_API_KEY"}


def resolve_cluster(
    settings: Settings, upstreams: tuple[WorkerSpec, ...], tree: ConfigNode, warnings: list[str]
) -> Settings:
    """Normalises the URLs and brings the secret in from its file."""
    cluster = settings.cluster
    node = tree.find("cluster")
    if cluster == ClusterSettings():
        return settings
    if cluster.etcd and cluster.coordinator_url:
        raise node.find("coordinator_url").error("a node joins through etcd or through coordinator_url, not both")
    cluster = replace(
        cluster,
        etcd=tuple(_etcd_url(part, node.find("etcd")) for text in cluster.etcd for part in text.split(",")),
        coordinator_url=cluster.coordinator_url and _coordinator_url(cluster.coordinator_url, node),
        advertise=cluster.advertise and _advertised(cluster.advertise, node.find("advertise")),
        secret=_secret(cluster, node),
        trtllm_uri=cluster.trtllm_uri and _trtllm_uri(cluster.trtllm_uri, settings, node.find("trtllm_uri")),
    )
    _check_etcd_access(cluster, node)
    for index, network in enumerate(cluster.allow):
        try:
            ipaddress.ip_network(network, strict=False)
        except ValueError:
            raise node.find("allow", index).error(f"{network!r} is not a network such as 10.0.0.0/24") from None
    settings = replace(settings, cluster=cluster)
    if cluster.is_node and _spans_machines(cluster):
        _check_exposure(settings, upstreams, tree, warnings)
    return settings


def link_settings(cluster: ClusterSettings) -> LinkSettings:
    paths = ("/cluster_info",) if cluster.etcd or cluster.trtllm_uri else ()
    return LinkSettings(
        secret=cluster.secret or "", forwarded_paths=paths + REGISTRATION_PATHS * cluster.takes_registrations
    )


def contacts(cluster: ClusterSettings) -> list[Endpoint]:
    """What a node dials in order to join."""
    return [Endpoint.of(url) for url in ([cluster.coordinator_url] if cluster.coordinator_url else cluster.etcd)]


def _spans_machines(cluster: ClusterSettings) -> bool:
    hosts = [cluster.advertise] if cluster.advertise else [contact.host for contact in contacts(cluster)]
    return not all(map(is_loopback, hosts))


def _one_url(text: str, node: ConfigNode, what: str) -> str:
    try:
        address, *others = parse_addresses(text)
    except AddressError as error:
        problem = str(error).replace("an engine address", what).replace("as api_key", "as settings of their own")
        raise node.error(problem) from None
    if others or address.dp_rank is not None:
        raise node.error(f"{text!r} is not {what}: it must name one host and one port")
    return address.url


def _names_port(text: str) -> bool:
    return ":" in text.rpartition("://")[2].partition("/")[0].rpartition("]")[2]


def _etcd_url(text: str, node: ConfigNode) -> str:
    url = _one_url(text.strip().removeprefix("etcd://"), node, "an etcd URL")
    if _names_port(text) or text.strip().startswith("http"):
        return url
    endpoint = Endpoint.of(url)._replace(port=_ETCD_PORT)
    return f"http://{endpoint.authority}{endpoint.prefix}"


def _coordinator_url(text: str, section: ConfigNode) -> str:
    node = section.find("coordinator_url")
    if not _names_port(text):
        raise node.error("coordinator_url needs a port: the `cluster.port` of the fleet to join")
    return f"https://{Endpoint.of(_one_url(text, node, 'a coordinator URL')).authority}"


def _advertised(text: str, node: ConfigNode) -> str:
    host = text.strip("[] ")
    if host in WILDCARDS or "/" in host or host.count(":") == 1:
        raise node.error(f"advertise must be one address or name of this machine, with no port; not {text!r}")
    return host


def _secret(cluster: ClusterSettings, section: ConfigNode) -> str | None:
    secret = cluster.secret
    node = section.find("secret")
    if cluster.secret_file:
        node = section.find("secret_file")
        if secret is not None:
            raise node.error("cluster.secret is set too; keep one of them")
        secret = read_text(Path(cluster.secret_file), cluster.secret_file)
    if secret is not None and len(secret := secret.strip()) < _MIN_SECRET:
        raise node.error(f"the cluster's secret needs {_MIN_SECRET} characters or more; try `openssl rand -hex 32`")
    return secret


def _trtllm_uri(text: str, settings: Settings, node: ConfigNode) -> str:
    if text.startswith("etcd://"):
        return f"etcd://{Endpoint.of(_etcd_url(text, node)).authority}"
    if not text.startswith(("http://", "https://")):
        raise node.error("the URI at which TensorRT-LLM's workers register starts with etcd:// or http://")
    endpoint = Endpoint.of(url := _one_url(text, node, "a URI"))
    if not (is_loopback(endpoint.host) and is_loopback(settings.host)):
        raise node.error("registration over HTTP carries no credentials, so this URI and `host` must be on loopback")
    if settings.port not in (0, endpoint.port):
        raise node.error(f"workers register on this fleet's own port, which is {settings.port}, not {endpoint.port}")
    if settings.cluster.is_node:
        raise node.error("in a cluster of fleets, TensorRT-LLM's workers must register in etcd")
    return url


def _check_etcd_access(cluster: ClusterSettings, node: ConfigNode) -> None:
    if (cluster.etcd_user is None) != (cluster.etcd_password is None):
        raise node.error("cluster.etcd_user and cluster.etcd_password go together")
    if cluster.etcd_key_file and not cluster.etcd_cert_file:
        raise node.find("etcd_key_file").error("cluster.etcd_key_file needs cluster.etcd_cert_file")
    if cluster.etcd_ca_file:
        check_ca_file(cluster.etcd_ca_file, node.find("etcd_ca_file"))
    if cluster.etcd_cert_file:
        check_key_pair(cluster.etcd_cert_file, cluster.etcd_key_file, node.find("etcd_cert_file"))
    if (cluster.etcd_ca_file or cluster.etcd_cert_file) and not all(url.startswith("https:") for url in cluster.etcd):
        raise node.find("etcd").error("with certificates for etcd, its URLs must start with https://")


def _check_exposure(
    settings: Settings, upstreams: tuple[WorkerSpec, ...], tree: ConfigNode, warnings: list[str]
) -> None:
    """Every node's frontends dial every worker, so each worker needs an address that means the same to all."""
    if not settings.cluster.secret:
        raise tree.find("cluster").error(
            "a cluster beyond loopback needs a secret, the same on every node: "
            "set FLEET_CLUSTER_SECRET or cluster.secret_file"
        )
    for worker in upstreams:
        if is_loopback(Endpoint.of(worker.url).host):
            key = {"any": "upstreams", "context": "prefill", "generation": "decode"}[worker.role]
            raise tree.find(key).error(f"other nodes cannot reach {worker.url}; give an address that they can")
    for index, entry in enumerate(settings.engines):
        node = tree.find("engines", index)
        if not entry.routed:
            continue
        if is_loopback(entry.host):
            # A preset's 0.0.0.0 ends here too: Fleet reaches such an engine, and its cache events, on loopback.
            raise node.find("host").error(
                f"other nodes cannot reach {entry.name}; set its `host` to this machine's address, and have it listen "
                "there; 0.0.0.0 works only for an entry with no `preset`"
            )
        if not (entry.api_key or entry.api_key_env or entry.forward_client_key):
            warnings.append(f"{node.where}: {entry.name} listens beyond loopback with no api_key")
        elif not _is_told_to_require_key(entry):
            warnings.append(
                f"{node.where}: {entry.name} listens beyond loopback and may be open to anyone: Fleet sends it a key, "
                f"but nothing in its entry makes it require one; {_key_advice(entry)}"
            )


def _is_told_to_require_key(entry: EngineCommand) -> bool:
    """Whether the engine's arguments or variables turn its own key check on. `api_key` alone does not."""
    words = (*entry.wrapper, *entry.command)
    if any(_KEY_FLAG.search(word) for word in words):
        return True
    if entry.engine not in (None, "other"):
        variable = _KEY_VARIABLES.get(entry.engine or "", "")
        return bool(entry.env.get(variable, os.environ.get(variable)))
    # An unknown program has its own flags and variables, so look for the key itself.
    key = entry.api_key or os.environ.get(entry.api_key_env or "", "")
    return bool(key) and any(key in text for text in (*words, *entry.env.values(), *entry.files.values()))


def _key_advice(entry: EngineCommand) -> str:
    if variable := _KEY_VARIABLES.get(entry.engine or ""):
        return f"set {variable} in its `env`"
    return "give it the key by its own flag or variable, or close its port to all but the nodes"
