"""The coordinator's settings."""

from msgspec import Struct

from ipc.keys import KeyLimits, KeyRules
from ipc.settings.cluster import ClusterSettings, NodeSettings
from ipc.settings.routing import Limits, RoutingSettings
from ipc.settings.store import StoreSettings
from ipc.workers import Dialect, WorkerSpec


class CoordinatorSettings(Struct, frozen=True, kw_only=True):
    """What the coordinator is given at its start, and again on each reload."""

    upstreams: tuple[WorkerSpec, ...] = ()  # external engines; supervised workers come in the `ProcessTable`
    dialect: Dialect = "auto"  # with `dp_aware`, the defaults for workers that are added at run time
    dp_aware: bool = False
    policy: str = "cache_aware"
    routing: RoutingSettings = RoutingSettings()
    limits: Limits = Limits()
    key_limits: dict[str, KeyLimits] = {}  # by key name
    aliases: dict[str, str] = {}
    tokenized_models: tuple[str, ...] = ()  # the models that frontends have a tokenizer for
    admin_token: str | None = None
    public_url: str = ""  # where the frontends listen, for `/status`
    cluster: ClusterSettings = ClusterSettings()
    node: NodeSettings | None = None
    plugin_dirs: tuple[str, ...] = ()  # where the policies' modules are, if they are not installed
    key_rules: dict[str, KeyRules] = {}  # of all the settings' keys, by name
    store: StoreSettings = StoreSettings()
    state_dir: str = ""
