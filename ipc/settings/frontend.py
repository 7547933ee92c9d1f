"""A frontend's settings."""

from typing import Annotated

from msgspec import Meta, Struct

from ipc.keys import KeyLimits, KeyRules
from ipc.settings.cluster import LinkSettings
from ipc.settings.generation import LocalModel
from ipc.settings.kinds import PATH
from ipc.settings.routing import Limits
from ipc.settings.store import StoreSettings
from ipc.settings.tracing import TracingSettings

Seconds = Annotated[float, Meta(gt=0, le=10**7)]
Size = Annotated[int, Meta(gt=0)]
RoutePath = Annotated[str, Meta(pattern=r"^/[A-Za-z0-9._~:/-]*$")]


class Timeouts(Struct, frozen=True, kw_only=True):
    """The `timeouts` section."""

    connect: Annotated[Seconds, Meta(description="Seconds to reach an engine, its name and TLS included.")] = 5
    first_token: Annotated[Seconds, Meta(description="Seconds from sending a stream to its first event.")] = 300
    silence: Annotated[Seconds, Meta(description="Seconds between two events of a stream.")] = 60
    thinking: Annotated[
        Seconds,
        Meta(description="Seconds that a healthy engine may be silent in a stream with tools or hidden reasoning."),
    ] = 1800
    heartbeat: Annotated[Seconds, Meta(description="Seconds between keep-alives to a client whose stream waits.")] = 15
    request: Annotated[Seconds, Meta(description="Seconds for the whole of a non-streaming request.")] = 1800
    worker_wait: Annotated[
        Seconds, Meta(description="Seconds that a request waits for a worker that is being restarted after a crash.")
    ] = 30
    headers: Annotated[Seconds, Meta(description="Seconds for a client to send a request's headers.")] = 10
    client: Annotated[
        Seconds, Meta(description="Seconds that a client may pause while it sends a body or reads a reply.")
    ] = 120
    keep_alive: Annotated[
        Seconds, Meta(description="Seconds that an idle client connection stays open. Keep it above a proxy's own.")
    ] = 20


class HttpSettings(Struct, frozen=True, kw_only=True):
    """The `http` section."""

    max_body_bytes: Annotated[Size, Meta(description="The largest request body.")] = 64 * 2**20
    body_budget_bytes: Annotated[
        Size, Meta(description="Memory that one frontend holds for requests and replies. Beyond it, new ones get 503.")
    ] = 2**30
    cors_origins: Annotated[
        tuple[str, ...], Meta(description="Web origins that may call the API, or `*`. None by default.")
    ] = ()
    tls_cert: Annotated[str | None, Meta(description="A PEM certificate chain. Turns TLS on.", extra=PATH)] = None
    tls_key: Annotated[str | None, Meta(description="Its PEM key, unless the chain's file holds it.", extra=PATH)] = (
        None
    )


class RelaySettings(Struct, frozen=True, kw_only=True):
    """The `relay` section."""

    extra_routes: Annotated[tuple[RoutePath, ...], Meta(description="More paths whose POSTs go to engines.")] = ()
    attempts: Annotated[int, Meta(ge=1, le=16, description="Workers that one request may fail on.")] = 3
    resume: Annotated[bool, Meta(description="Continue a broken stream on another worker.")] = True
    hold_tool_calls: Annotated[
        bool, Meta(description="Send a stream's tool calls only when they are whole, so that it can be resumed.")
    ] = True
    resume_budget_bytes: Annotated[
        Size,
        Meta(description="How much of `http.body_budget_bytes` may be kept to resume streams."),
    ] = 256 * 2**20
    ask_for_usage: Annotated[
        bool, Meta(description="Ask engines for a stream's usage. Turn it off for one that refuses `stream_options`.")
    ] = True


class ConfiguredKey(Struct, frozen=True, kw_only=True):
    """A key from the settings."""

    name: str  # Names the key in limits, logs and stored state; never the secret.
    secret: str
    rules: KeyRules = KeyRules()


class FrontendSettings(Struct, frozen=True, kw_only=True):
    """All that a frontend is given at its start."""

    http: HttpSettings = HttpSettings()
    timeouts: Timeouts = Timeouts()
    relay: RelaySettings = RelaySettings()
    drain_timeout: float = 60
    aliases: dict[str, str] = {}
    weighted_aliases: dict[str, dict[str, float]] = {}  # They are in `aliases` too.
    fallbacks: dict[str, tuple[str, ...]] = {}  # for each model, all that a request may go to, in order
    # The generators' models, and models of HTTP engines that have a configured tokenizer.
    local_models: tuple[LocalModel, ...] = ()
    max_local_prefill: int = 0
    api_keys: tuple[ConfiguredKey, ...] = ()
    cache_salt_per_key: bool = False
    limits: Limits = Limits()
    key_limits: dict[str, KeyLimits] = {}  # by key name
    store: StoreSettings = StoreSettings()
    tracing: TracingSettings = TracingSettings()
    link: LinkSettings = LinkSettings()
    state_dir: str = ""
