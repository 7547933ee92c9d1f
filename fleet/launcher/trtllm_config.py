"""Reads the YAML of `trtllm-serve disaggregated` as Fleet's settings, and names each key that has no effect."""

from dataclasses import replace

from fleet.schema.convert import untyped
from fleet.schema.fields import fields_of
from fleet.schema.settings import MAX_FRONTENDS, Settings
from fleet.schema.tree import ConfigNode, nearest, overlay

_SECTIONS = {"context_servers": ("prefill", "context"), "generation_servers": ("decode", "generation")}
_POLICIES = {
    "round_robin": "round_robin",
    "load_balancing": "least_load",
    "kv_cache_aware": "cache_aware",
    "conversation": "conversation",
}
_RENAMED = {"hostname": "host", "port": "port", "server_keep_alive_timeout": "timeouts.keep_alive"}
_FOR_EACH_WORKER = {"schedule_style": "schedule_style", "internal_request_auth_key": "internal_auth_key"}
_FOR_THE_CLUSTER = {
    "schedule_style": "cluster.trtllm_schedule_style",
    "internal_request_auth_key": "cluster.trtllm_auth_key",
}
# The last two are the workers' own: each states its time to live when it registers.
_CLUSTER_KEYS = ("cluster_uri", "cluster_name", "minimal_instances", "heartbeat_interval_sec", "inactive_timeout_sec")
_TIMELINES = "request timelines are always at /perf_metrics on the coordinator's port"
# Each key's value at which Fleet behaves the same anyway, and why another value has no effect.
_UNSUPPORTED: dict[str, tuple[object, str]] = {
    "disagg_coordinator_url": (None, "Fleet cannot join TensorRT-LLM's coordinator, and runs its own"),
    "node_id": (None, "Fleet assigns node ids itself"),
    "allow_request_chat_template": (True, "Fleet relays `chat_template`, and each worker's own setting decides"),
    "gen_strip_message_history": (False, "the generation worker gets the whole history"),
    "gen_tokids_ctxbytes": (False, "prompt ids travel as JSON"),
    "bounded_replay_on_generation": (False, "Fleet has no such mode"),
    "perf_metrics_max_requests": (0, _TIMELINES),
    "return_perf_metrics": (False, _TIMELINES),
    "perf_metrics_output_dir": (None, _TIMELINES),
}
_OTHER_KEYS = ("num_workers", "max_retries", "conditional_disagg_config", "otlp_config", "disagg_cluster")
_KNOWN = (*_SECTIONS, *_RENAMED, *_FOR_EACH_WORKER, *_UNSUPPORTED, *_OTHER_KEYS)
_MAX_ATTEMPTS = 16


def translate_router_config(tree: ConfigNode, warnings: list[str]) -> ConfigNode:
    """Any other file's tree comes back as it is."""
    if not any(map(tree.has, (*_SECTIONS, "disagg_cluster"))):
        return tree
    return _Translation(tree, warnings).run()


class _Translation:
    def __init__(self, tree: ConfigNode, warnings: list[str]) -> None:
        self._source = tree
        self._warnings = warnings
        self._result = tree.with_data({"dialect": "trtllm", "policy": "round_robin", "generators": 0})

    def run(self) -> ConfigNode:
        keys = _members(self._source, "the file")
        # TensorRT-LLM's coordinator takes the port below. Fleet's usual 8001 is where its examples put a worker.
        port = _whole_number(keys["port"], "port") if "port" in keys else 8000
        self._set("coordinator_port", self._source.find("port").with_data(max(port - 1, 0)))
        # Fleet's own settings may stand beside the others, and win. `model` is the workers' here.
        own = {key: keys.pop(key) for key in keys.keys() & fields_of(Settings).keys() - {"model", *_KNOWN}}
        for key, node in keys.items():
            self._top_level(key, node)
        self._servers(keys)
        return overlay(self._result, replace(self._source, value=own))

    def _top_level(self, key: str, node: ConfigNode) -> None:
        if key in _RENAMED:
            self._set(_RENAMED[key], node.with_data("127.0.0.1") if node.value == "localhost" else node)
        elif key == "num_workers":
            self._set("http_workers", self._capped(node, key, MAX_FRONTENDS))
        elif key == "max_retries":
            self._set("relay.attempts", self._capped(node, key, _MAX_ATTEMPTS - 1, plus=1))
        elif key == "conditional_disagg_config":
            if length := _sole_member(node, key, "max_local_prefill_length"):
                self._set("max_local_prefill", length)
        elif key == "otlp_config":
            endpoint = _sole_member(node, key, "otlp_traces_endpoint")
            if endpoint and str(endpoint.value).startswith(("http://", "https://")):
                self._set("tracing.endpoint", endpoint)
            elif endpoint:
                self._ignore(endpoint, f"{key}.otlp_traces_endpoint", "Fleet exports traces over HTTP only")
        elif key == "disagg_cluster":
            self._cluster(node)
        elif key in _UNSUPPORTED:
            harmless, reason = _UNSUPPORTED[key]
            if untyped(replace(node, quoted=False)) != harmless:
                self._ignore(node, key, reason)
        elif key not in (*_SECTIONS, *_FOR_EACH_WORKER, "router"):
            self._ignore_worker_key(node, key, (*_KNOWN, *fields_of(Settings).keys() - {"model"}))

    def _cluster(self, node: ConfigNode) -> None:
        keys = _known_members(node, "disagg_cluster", _CLUSTER_KEYS)
        if "cluster_uri" not in keys:
            raise node.error("disagg_cluster needs `cluster_uri`")
        self._set("cluster.trtllm_uri", keys["cluster_uri"])
        self._set("cluster.trtllm_name", keys.get("cluster_name", node.with_data("")))
        floors = _known_members(
            keys.get("minimal_instances", node.with_data({})), "minimal_instances", tuple(_SECTIONS)
        )
        for name, (role, _) in _SECTIONS.items():
            self._set(f"cluster.min_{role}", floors.get(name, node.with_data(1)))
        for theirs, ours in _FOR_THE_CLUSTER.items():
            if self._source.has(theirs):
                self._set(ours, self._source.find(theirs))

    def _servers(self, keys: dict[str, ConfigNode]) -> None:
        options = {ours: keys[theirs] for theirs, ours in _FOR_EACH_WORKER.items() if theirs in keys}
        urls: dict[str, list[ConfigNode]] = {}
        for name, (_, role) in _SECTIONS.items():
            section = _members(keys[name], name) if name in keys else {}
            if router := section.get("router") or keys.get("router"):
                self._router(router, f"{name}.router", role)
            for key, node in section.items():
                if key not in ("router", "urls", "num_instances"):
                    self._ignore_worker_key(node, f"{name}.{key}", ("router", "urls", "num_instances"))
            if "disagg_cluster" not in keys:
                urls[name] = _urls(section, name, self._source.find(name))
            elif "urls" in section:
                self._ignore(section["urls"], f"{name}.urls", "with disagg_cluster, workers register themselves")
        decoding = [node.value for node in urls.get("generation_servers", ())]
        for name, nodes in urls.items():
            entries = []
            for node in nodes:
                if name == "context_servers" and node.value in decoding:
                    self._ignore(node, f"{name}.urls: {node.value}", "a worker has one role, and this one decodes")
                else:
                    entries.append(replace(node, value={"url": node, **options}))
            self._set(_SECTIONS[name][0], replace(self._source.find(name), value=entries))

    def _router(self, router: ConfigNode, name: str, role: str) -> None:
        for key, node in _members(router, name).items():
            if key != "type":
                self._ignore(node, f"{name}.{key}", "Fleet's policies take no arguments")
            elif policy := _POLICIES.get(str(node.value).strip().lower()):
                self._set(f"routing.roles.{role}", node.with_data(policy))
            else:
                raise node.error(f"{name}.type must be one of {', '.join(_POLICIES)}")

    def _capped(self, node: ConfigNode, key: str, most: int, plus: int = 0) -> ConfigNode:
        value = _whole_number(node, key)
        if value > most:
            self._warnings.append(f"{node.where}: {key} is {value}, and Fleet's most is {most}; using that")
        return node.with_data(min(value, most) + plus)

    def _set(self, setting: str, node: ConfigNode) -> None:
        for key in reversed(setting.split(".")):
            node = replace(node, value={key: node})
        self._result = overlay(self._result, node)

    def _ignore(self, node: ConfigNode, name: str, reason: str) -> None:
        self._warnings.append(f"{node.where}: {name} has no effect: {reason}")

    def _ignore_worker_key(self, node: ConfigNode, name: str, known: tuple[str, ...]) -> None:
        """TensorRT-LLM hands every key that it does not know to the workers, so a misspelt one is silent there."""
        key = name.rpartition(".")[2]
        match = nearest(key, known)
        if match and abs(len(match) - len(key)) <= 2:
            self._ignore(node, name, f"it is not a setting of the router; did you mean {match!r}?")
        else:
            self._ignore(node, name, "Fleet does not start these workers, so give it to each `trtllm-serve`")


def _members(node: ConfigNode, name: str) -> dict[str, ConfigNode]:
    if not isinstance(node.value, dict):
        raise node.error(f"{name} must be a map of `name: value` lines")
    return {key: item for key, item in node.value.items() if item.value is not None and not key.startswith("x-")}


def _known_members(node: ConfigNode, name: str, known: tuple[str, ...]) -> dict[str, ConfigNode]:
    members = _members(node, name)
    for key, item in members.items():
        if key not in known:
            match = nearest(key, known)
            hint = f"did you mean {match!r}?" if match else f"the settings here are {', '.join(known)}"
            raise item.error(f"unknown setting {key!r} in {name}; {hint}")
    return members


def _sole_member(node: ConfigNode, name: str, key: str) -> ConfigNode | None:
    return _known_members(node, name, (key,)).get(key)


def _whole_number(node: ConfigNode, name: str) -> int:
    value = untyped(replace(node, value=node.value.strip(), quoted=False)) if isinstance(node.value, str) else None
    if isinstance(value, bool) or not isinstance(value, int | float) or value < 0 or value % 1:
        raise node.error(f"{name} must be a whole number")
    return int(value)


def _urls(section: dict[str, ConfigNode], name: str, place: ConfigNode) -> list[ConfigNode]:
    given = section.get("urls")
    urls = [] if given is None else given.value if isinstance(given.value, list) else [given]
    stated = section.get("num_instances")
    count = _whole_number(stated, f"{name}.num_instances") if stated else None
    if not urls and (name == "generation_servers" or (section and count != 0)):
        raise place.error(f"{name} needs `urls`: Fleet routes to workers that are running; a preset launches them")
    if stated and count != len(urls):
        raise stated.error(f"{name}.num_instances is {count}, but there are {len(urls)} urls")
    return urls
