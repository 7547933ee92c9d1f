"""Reads the settings and checks every rule that needs no model, plug-in or network."""

import os
import re
from dataclasses import dataclass
from dataclasses import replace as replace_node

from msgspec.structs import replace

from fleet.launcher.expand import expand_presets
from fleet.launcher.trtllm_config import translate_router_config
from fleet.schema.convert import convert
from fleet.schema.settings import DEFAULT_MODEL, Settings
from fleet.schema.tree import ConfigNode
from fleet.settings.access import resolve_access
from fleet.settings.cluster import resolve_cluster
from fleet.settings.engines import fixed_ports, placeholders, replica_names
from fleet.settings.sources import Sources
from fleet.settings.upstreams import upstream_workers, worker_template
from ipc.addresses import Endpoint, is_loopback
from ipc.workers import WorkerSpec

_OWN_NAMES = re.compile(r"(frontend|generator|prefill|decode)-[0-9]+|coordinator|proxy|supervisor")


@dataclass(frozen=True)
class LoadedSettings:
    """Checked settings, with what was derived while checking them."""

    settings: Settings  # with `generators` and `model` decided, presets expanded and secrets read
    upstreams: tuple[WorkerSpec, ...]
    tree: ConfigNode  # for the place of a setting in an error
    warnings: list[str]
    secret_variables: set[str]  # the environment variables that secrets were taken from

    @property
    def names_workers(self) -> bool:
        """Whether the settings ask for any worker, rather than leaving the default generator."""
        keys = ("model", "generators", "decode_generators")
        return any(map(self.tree.has, keys)) or _has_other_workers(self.settings)


def load(sources: Sources) -> LoadedSettings:
    warnings: list[str] = []
    tree = expand_presets(sources.with_overrides(translate_router_config(sources.file_tree(), warnings), warnings))
    variables: set[str] = set()
    settings = convert(tree, Settings, variables=variables)
    settings = resolve_access(_decide_generators(settings, tree), tree, variables)
    hosts = {key: _host(getattr(settings, key), key, tree.find(key)) for key in ("host", "coordinator_host")}
    settings = replace(settings, **hosts)
    upstreams = upstream_workers(settings, tree, warnings)
    settings = resolve_cluster(settings, upstreams, tree, warnings)
    _check_ports(settings, upstreams, tree)
    _check_engines(settings, upstreams, tree)
    _check_roles(settings, tree)
    _check_aliases(settings, tree)
    if not is_loopback(settings.host) and not settings.api_keys:
        warnings.append(
            f"serving on {settings.host} with no API keys: anyone who can reach it can use it; set api_keys"
        )
    engines = (*settings.upstreams, *settings.prefill, *settings.decode, *settings.engines)
    variables.update(entry.api_key_env for entry in engines if entry.api_key_env)
    return LoadedSettings(settings, upstreams, tree, warnings, variables)


def load_address(sources: Sources) -> tuple[str | None, int]:
    """The run directory and the port alone, so that a mistake elsewhere does not hide a running fleet."""
    tree = sources.with_overrides(translate_router_config(sources.file_tree(), []), [])
    wanted = {key: tree.find(key) for key in ("run_dir", "port") if tree.has(key)}
    settings = convert(replace_node(tree, value=wanted), Settings)
    return settings.run_dir, settings.port


def _host(text: str, key: str, node: ConfigNode) -> str:
    host = text.strip("[] ")
    if not re.fullmatch(r"[\w.-]+|[0-9a-fA-F]*:[0-9a-fA-F]*:[0-9a-fA-F:.]*(%[\w.-]+)?", host):
        raise node.error(f"{key} must be a host name or an IP address, with no scheme or port, not {text[:80]!r}")
    return host


def _has_other_workers(settings: Settings) -> bool:
    engines = settings.upstreams or settings.prefill or settings.decode or settings.engines
    return bool(engines or settings.prefill_generators or settings.decode_generators or settings.cluster.finds_workers)


def _decide_generators(settings: Settings, tree: ConfigNode) -> Settings:
    generators = settings.generators
    if generators is None:
        # Naming a model asks for a generator, even beside HTTP engines.
        disaggregated = settings.prefill_generators or settings.decode_generators
        generators = int(not disaggregated and (bool(settings.model) or not _has_other_workers(settings)))
    tokenizers = {
        name: _folder_or_id(model, tree.find("tokenizers", name)) for name, model in settings.tokenizers.items()
    }
    return replace(settings, generators=generators, model=settings.model or DEFAULT_MODEL, tokenizers=tokenizers)


def model_source(loaded: LoadedSettings) -> str:
    """Where the generators' model is. Clients go on calling it by the name that the user wrote."""
    return _folder_or_id(str(loaded.settings.model), loaded.tree.find("model"))


def _folder_or_id(model: str, node: ConfigNode) -> str:
    path = node.base / os.path.expanduser(model)
    return os.path.normpath(path) if os.path.exists(path) else model


def _check_ports(settings: Settings, upstreams: tuple[WorkerSpec, ...], tree: ConfigNode) -> None:
    hosts = {settings.host, settings.coordinator_host}
    if settings.port == settings.coordinator_port != 0 and (len(hosts) == 1 or hosts & {"0.0.0.0", "::"}):
        node = tree.find("coordinator_port" if tree.has("coordinator_port") else "port")
        raise node.error(f"port and coordinator_port are both {settings.port}; change one of them")
    local = {"localhost", "127.0.0.1"}
    for worker in upstreams:
        endpoint = Endpoint.of(worker.url)
        everywhere = settings.host in ("0.0.0.0", "::") and is_loopback(endpoint.host)
        same_host = everywhere or endpoint.host == settings.host or {endpoint.host, settings.host} <= local
        if same_host and endpoint.port == settings.port:
            key = {"any": "upstreams", "context": "prefill", "generation": "decode"}[worker.role]
            raise tree.find(key).error(f"{worker.url} is this fleet's own address; give the fleet another --port")


def _check_engines(settings: Settings, upstreams: tuple[WorkerSpec, ...], tree: ConfigNode) -> None:
    names = {worker.id for worker in upstreams}
    ports = {settings.port: "the fleet", settings.coordinator_port: "the coordinator"}
    generators = {
        "generator": settings.generators,
        "prefill": settings.prefill_generators,
        "decode": settings.decode_generators,
    }
    for index, entry in enumerate(settings.engines):
        node = tree.find("engines", index)
        used = placeholders(entry)
        worker_template(entry, settings, node)
        _host(entry.host, "host", node.find("host"))
        if not entry.numbered and entry.replicas != 1:
            raise node.find("numbered").error(f"{entry.name} needs numbers for its {entry.replicas} replicas")
        for name in replica_names(entry):
            if name in names or (_OWN_NAMES.fullmatch(name) and generators.get(name.rpartition("-")[0], True)):
                raise node.find("name").error(f"two processes or workers would be named {name}; choose another name")
            names.add(name)
        for port in fixed_ports(entry):
            if port in ports or port > 65535:
                raise node.find("port").error(f"{entry.name} needs port {port}, which {ports.get(port, 'no one')} has")
            ports[port] = entry.name
        if not entry.port and "port" not in used and (entry.routed or entry.probe != "none"):
            raise node.find("command").error(f"put {{port}} in the command of {entry.name}, or set the `port` it uses")
        if entry.replicas and len(entry.devices) % entry.replicas:
            raise node.find("devices").error(
                f"{len(entry.devices)} devices do not split among {entry.replicas} replicas"
            )
        for placeholder in used:
            if placeholder.startswith("file:") and placeholder[5:] not in entry.files:
                raise node.find("command").error(f"{{{placeholder}}} names no entry of `files`")
        if bad := [name for name in (*entry.env, entry.device_variable) if not name or "=" in name]:
            raise node.find("env").error(f"{bad[0].partition('=')[0]!r}: write variables as `NAME: value`")


def _check_roles(settings: Settings, tree: ConfigNode) -> None:
    if settings.cluster.is_node or settings.cluster.finds_workers:
        return  # The decode workers may be elsewhere.
    if settings.prefill_generators and not settings.decode_generators:
        raise tree.find("prefill_generators").error("prefill generators need decode_generators to hand requests to")
    launched = {entry.role for entry in settings.engines if entry.routed and entry.replicas}
    if (settings.prefill or "context" in launched) and not (settings.decode or "generation" in launched):
        node = tree.find("prefill" if settings.prefill else "engines")
        raise node.error("prefill engines need decode engines to hand requests to")


def _check_aliases(settings: Settings, tree: ConfigNode) -> None:
    for alias, model in settings.aliases.items():
        if model in settings.aliases:
            raise tree.find("aliases", alias).error(f"the alias {alias} must name a model, not the alias {model}")
