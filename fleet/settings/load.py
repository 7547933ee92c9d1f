"""Reads the settings and checks every rule that needs no model, plug-in or network."""

import os
import re
from collections.abc import Iterator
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
from fleet.settings.engines import fixed_ports, placeholders
from fleet.settings.groups import Group, read_groups
from fleet.settings.model_names import check_model_names
from fleet.settings.sources import Sources
from fleet.settings.upstreams import upstream_workers, worker_template
from ipc.addresses import Endpoint, is_loopback
from ipc.workers import WorkerSpec


@dataclass(frozen=True)
class LoadedSettings:
    """Checked settings, with what was derived while checking them."""

    settings: Settings  # with `generators` and `model` decided, presets expanded and secrets read
    upstreams: tuple[WorkerSpec, ...]
    groups: tuple[Group, ...]
    tree: ConfigNode  # for the place of a setting in an error
    warnings: list[str]
    secret_variables: set[str]  # the environment variables that secrets were taken from

    @property
    def names_workers(self) -> bool:
        """Whether the settings ask for any worker, rather than leaving the default generator."""
        keys = ("model", "generators", "decode_generators")
        return any(map(self.tree.has, keys)) or self.has_other_workers

    @property
    def has_outside_workers(self) -> bool:
        """Whether there may be workers that this fleet does not launch."""
        return bool(self.upstreams) or self.settings.cluster.finds_workers or self.settings.cluster.is_node

    @property
    def has_other_workers(self) -> bool:
        """Whether there are workers besides the generators that `generators` counts."""
        return _has_other_workers(self.settings, any(not group.is_top_level for group in self.groups))


def load(sources: Sources) -> LoadedSettings:
    warnings: list[str] = []
    tree = sources.with_overrides(translate_router_config(sources.file_tree(), warnings), warnings)
    tree, written = expand_presets(tree)
    variables: set[str] = set()
    settings = convert(tree, Settings, variables=variables)
    settings = resolve_access(_decide_generators(settings, tree, bool(written)), tree, variables)
    hosts = {key: _host(getattr(settings, key), key, tree.find(key)) for key in ("host", "coordinator_host")}
    settings = replace(settings, **hosts)
    upstreams = upstream_workers(settings, tree, warnings)
    settings = resolve_cluster(settings, upstreams, tree, warnings)
    _check_ports(settings, upstreams, tree)
    _check_engines(settings, tree)
    groups = read_groups(settings, tree, written, {worker.id for worker in upstreams})
    _check_roles(settings, groups, tree)
    warnings += check_model_names(settings, tree, groups, upstreams)
    warnings += _doubts(settings, groups)
    if not is_loopback(settings.host) and not settings.api_keys:
        warnings.append(
            f"serving on {settings.host} with no API keys: anyone who can reach it can use it; set api_keys"
        )
    engines = (*settings.upstreams, *settings.prefill, *settings.decode, *settings.engines)
    variables.update(entry.api_key_env for entry in engines if entry.api_key_env)
    return LoadedSettings(settings, upstreams, groups, tree, warnings, variables)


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


def _has_other_workers(settings: Settings, has_entries: bool) -> bool:
    engines = settings.upstreams or settings.prefill or settings.decode or has_entries
    return bool(engines or settings.prefill_generators or settings.decode_generators or settings.cluster.finds_workers)


def _decide_generators(settings: Settings, tree: ConfigNode, has_entries: bool) -> Settings:
    generators = settings.generators
    if generators is None:
        # Naming a model asks for a generator, even beside HTTP engines.
        disaggregated = settings.prefill_generators or settings.decode_generators
        generators = int(not disaggregated and (bool(settings.model) or not _has_other_workers(settings, has_entries)))
    tokenizers = {
        name: tree.find("tokenizers", name).folder_or_id(model) for name, model in settings.tokenizers.items()
    }
    return replace(settings, generators=generators, model=settings.model or DEFAULT_MODEL, tokenizers=tokenizers)


def model_source(loaded: LoadedSettings) -> str:
    """Where the generators' model is. Clients go on calling it by the name that the user wrote."""
    return loaded.tree.find("model").folder_or_id(str(loaded.settings.model))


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


def _check_engines(settings: Settings, tree: ConfigNode) -> None:
    ports = {settings.port: "the fleet", settings.coordinator_port: "the coordinator"}
    for index, entry in enumerate(settings.engines):
        node = tree.find("engines", index)
        used = placeholders(entry)
        worker_template(entry, settings, node)
        _host(entry.host, "host", node.find("host"))
        replicas = entry.count.most
        if not entry.numbered and replicas != 1:
            raise node.find("numbered").error(f"{entry.name} needs numbers for its {replicas} replicas")
        for port in fixed_ports(entry):
            if port in ports or port > 65535:
                raise node.find("port").error(f"{entry.name} needs port {port}, which {ports.get(port, 'no one')} has")
            ports[port] = entry.name
        if not entry.port and "port" not in used and (entry.routed or entry.probe != "none"):
            raise node.find("command").error(f"put {{port}} in the command of {entry.name}, or set the `port` it uses")
        if replicas and len(entry.devices) % replicas:
            raise node.find("devices").error(f"{len(entry.devices)} devices do not split among {replicas} replicas")
        for placeholder in used:
            if placeholder.startswith("file:") and placeholder[5:] not in entry.files:
                raise node.find("command").error(f"{{{placeholder}}} names no entry of `files`")
        if bad := [name for name in (*entry.env, entry.device_variable) if not name or "=" in name]:
            raise node.find("env").error(f"{bad[0].partition('=')[0]!r}: write variables as `NAME: value`")


def _check_roles(settings: Settings, groups: tuple[Group, ...], tree: ConfigNode) -> None:
    if settings.cluster.is_node or settings.cluster.finds_workers:
        return  # The decode workers may be elsewhere.
    if settings.prefill_generators and not settings.decode_generators:
        raise tree.find("prefill_generators").error("prefill generators need decode_generators to hand requests to")
    launched = {group.role for group in groups if group.routed and group.count.most and not group.is_top_level}
    if (settings.prefill or "context" in launched) and not (settings.decode or "generation" in launched):
        node = tree.find("prefill" if settings.prefill else "engines")
        raise node.error("prefill engines need decode engines to hand requests to")


def _doubts(settings: Settings, groups: tuple[Group, ...]) -> Iterator[str]:
    for group in groups:
        node = group.node.find("model")
        if group.model_path and not os.path.exists(node.folder_or_id(group.model_path)):
            yield f"{node.where}: {group.name} needs {group.model_path}, which does not exist"
        if not group.count.most:
            advice = "to load it on demand, write `min_replicas: 0` instead"
            yield f"{group.node.where}: {group.name} has 0 replicas, so it never runs; {advice}"
        elif settings.memory_budget and not (group.memory or group.is_top_level):
            yield f"{group.node.where}: {group.name} states no `memory`, so memory_budget does not count it"
