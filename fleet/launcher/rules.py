"""The layouts that are refused before anything starts."""

from fleet.launcher.devices import VARIABLES
from fleet.launcher.entry import PresetEntry, require
from fleet.launcher.presets import PRESETS

_UNSET = PresetEntry(preset="vllm", model="")
_SPECIAL_KEYS = sorted({key for engine in PRESETS.values() for key in engine.own_keys})
_DERIVED_KEYS = ("engine", "dialect", "bootstrap_port", "kv_events")


def check_entry(entry: PresetEntry) -> None:
    engine = PRESETS[entry.preset]
    for key in _DERIVED_KEYS:
        require(getattr(entry, key) is None, key, f"the preset decides `{key}`; remove it")
    for key in _SPECIAL_KEYS:
        unused = getattr(entry, key) == getattr(_UNSET, key)
        require(unused or key in engine.own_keys, key, f"the {entry.preset} preset has no `{key}`")
    require(entry.engine_role != "master" or "master" in engine.own_keys, "role", "only LightLLM has a master")
    reserved = {**engine.reserved_flags, "--host": "host", "--port": "port"}
    if not set(VARIABLES.values()).isdisjoint(entry.env):
        # The entry names its own devices, so its pipeline stages need not be counted.
        reserved = {flag: key for flag, key in reserved.items() if key != "pp"}
    for arg in entry.args:
        key = reserved.get(arg.partition("=")[0].replace("_", "-"), "")
        require(not key, "args", f"set `{key}` rather than passing {arg}")
    if entry.disaggregated and "master" not in engine.own_keys:
        require(entry.host not in ("0.0.0.0", "::"), "host", "its peers dial `host`, so it must be one address")
    require(entry.count.is_fixed or entry.nodes == 1, "nodes", "a server that spans machines needs a fixed count")
    _check_nodes(entry)
    engine.check(entry)


def _check_nodes(entry: PresetEntry) -> None:
    require(entry.node_rank < entry.nodes, "node_rank", f"node_rank must be below nodes, which is {entry.nodes}")
    if entry.nodes == 1:
        require(not entry.leader, "leader", "`leader` is for a server that spans machines; set nodes")
        return
    spread = f"tp x dp x pp is {entry.world_size} devices, which do not split among {entry.nodes} nodes"
    require(entry.world_size % entry.nodes == 0, "nodes", spread)
    each = entry.world_size // entry.nodes
    uneven = f"a DP rank's {entry.tp} devices do not fit evenly on nodes with {each} each"
    require(each % entry.tp == 0 or entry.tp % each == 0, "tp", uneven)
    require(entry.leader, "nodes", "set `leader` to the address of node 0")
    require(not entry.cache_events, "cache_events", "cache events can be read only from a server on one machine")


def check_pair(entry: PresetEntry, other: PresetEntry) -> None:
    """Refuses an entry that conflicts with an earlier one."""
    require(entry.label != other.label, "name", f"two entries are named {entry.label}; give one a `name`")
    if entry.preset == other.preset:
        PRESETS[entry.preset].check_pair(entry, other)
    if not (entry.disaggregated and other.disaggregated and entry.served == other.served):
        return
    for key in ("preset", "kv_connector", "schedule_style", "internal_auth_key"):
        same = getattr(entry, key) == getattr(other, key)
        require(same, key, f"it exchanges KV with {other.label}, so both need the same `{key}`")
    if entry.engine_role != other.engine_role and PRESETS[entry.preset].needs_equal_shards:
        divides = entry.tp % other.tp == 0 or other.tp % entry.tp == 0
        require(divides, "tp", f"KV cannot move between tp {entry.tp} and {other.label}'s tp {other.tp}")
