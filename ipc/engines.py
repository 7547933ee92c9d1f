"""What each engine can do, and what it needs from a request.

A worker has capabilities, a request has needs, and selection offers a request only the workers that meet them.
Code elsewhere reads a profile's fields and never compares an engine's name.
"""

import re
from dataclasses import dataclass
from typing import Final, Literal

from ipc.workers import Worker

# Capabilities are bits of a plain integer, because `IntFlag` is too slow for the selection loop.
Capabilities = int
HTTP_API: Final = 1  # It takes the client's request as HTTP, with any route and any parameter.
TOKEN_API: Final = 2  # It takes token ids from the frontend, and can resume a reply from them.
CONTINUES_CHAT: Final = 4  # It obeys `continue_final_message`, so it can resume a chat from its text.

Release = tuple[int, int, int]
# How an engine takes unfinished reasoning: as the prompt's token ids, or in a final assistant message, either between
# the model's markers in its text or in its `reasoning_content`.
ReasoningPrefill = Literal["tokens", "text", "message"]


@dataclass(frozen=True, kw_only=True)
class TokenizeRoute:
    """How to ask an engine for a text's tokens."""

    path: bytes = b"/tokenize"
    text_field: str = "prompt"
    takes_options: bool = False  # It takes `model` and `add_special_tokens`.


@dataclass(frozen=True, kw_only=True)
class MessagesStyle:
    """How an engine makes a chat of a Messages request."""

    drops_billing_block: bool
    system_separator: str  # between the blocks of `system`
    late_system_separator: str  # between the blocks of a system message
    result_separator: str  # between the blocks of a tool's result
    # Where the template takes system text only at the start, later text joins the turn before it, inside these tags.
    # None: it joins the first system message.
    late_system_tags: tuple[str, str] | None = None
    default_strict: bool | None = None  # the `strict` that a tool gets if it has none


@dataclass(frozen=True, kw_only=True)
class ChatStyle:
    """What an engine does to a chat before its template sees it."""

    part_separator: str = "\n"
    keeps_tool_field_order: bool = False
    shows_only_chosen_tools: bool = False  # It leaves out the tools that `tool_choice` rules out.
    messages: MessagesStyle | None = None  # None: as Fleet's own translation


@dataclass(frozen=True, kw_only=True)
class EngineProfile:
    name: str
    title: str  # for messages
    capabilities: Capabilities = HTTP_API
    tokenize: TokenizeRoute = TokenizeRoute(takes_options=True)
    chat_style: ChatStyle = ChatStyle()
    # The limit that it assumes for a completion with no `max_tokens`. None: it has no limit.
    default_completion_tokens: int | None = None
    # It samples the same answer again from the same `seed`, or at least accepts the field.
    takes_seed: bool = True
    # How it goes on with unfinished reasoning, and the first release that is known to.
    reasoning_prefill: tuple[Release, ReasoningPrefill] | None = None
    # It can hand a prompt's KV from a prefill worker to a decode worker.
    disaggregates: bool = False
    # The KV connectors with which it can do so for /v1/messages too.
    messages_connectors: tuple[str, ...] = ()
    # Its decode worker also serves a request that no prefill worker has seen.
    local_prefill: bool = True
    # It obeys KV transfer fields in any request, so a client's must be removed.
    obeys_transfer_fields: bool = False
    # The body field that names a DP rank, with the first release that has it, newest first.
    rank_fields: tuple[tuple[Release, str], ...] = ()
    # It always reports its number of DP ranks, so a configured rank beyond that number is a mistake.
    reports_ranks: bool = False
    # Routes that show at no cost that its server answers, and routes that its scheduler must answer.
    # In both lists, the preferred route comes first, and the later ones are for releases that lack it.
    probe_paths: tuple[str, ...] = ("/health", "/v1/models")
    deep_check_paths: tuple[str, ...] = ()
    # Deep checks for an engine that is under no suspicion, where those above would cost too much.
    idle_check_paths: tuple[str, ...] | None = None
    # One step of its scheduler often outlasts the deep checks, since it commonly runs on a CPU.
    has_long_steps: bool = False
    # It picks a LoRA adapter only by `base:adapter`, and answers the bare name from the base model.
    adapter_needs_base: bool = False
    # The routes on which it reads the adapter from `lora_path` instead, and those on which it applies no adapter.
    lora_path_routes: tuple[bytes, ...] = ()
    routes_without_adapters: tuple[bytes, ...] = ()
    # It answers a chat or a completion that has any of these optional fields of OpenAI's with a 400.
    refused_fields: frozenset[str] = frozenset()
    # Its `priority` is a fraction, of which the higher goes first. It gets none of Fleet's whole numbers.
    fractional_priority: bool = False
    # It takes a model's name with or without this ending.
    default_tag: str = ""
    # The routes that make it give up its device's memory, and take it back.
    sleep_routes: tuple[str, str] | None = None
    # The routes that load and unload a LoRA adapter.
    adapter_routes: tuple[str, str] | None = None
    # The flag that sets the key which both kinds of route need, if that is not its API key.
    admin_key_flag: str = ""


GENERATOR: Final = EngineProfile(name="generator", title="generator", capabilities=TOKEN_API, disaggregates=True)

PROFILES: Final[dict[str, EngineProfile]] = {
    "vllm": EngineProfile(
        name="vllm",
        title="vLLM",
        chat_style=ChatStyle(
            messages=MessagesStyle(
                drops_billing_block=True, system_separator="", late_system_separator="", result_separator="\n"
            )
        ),
        capabilities=HTTP_API | CONTINUES_CHAT,
        default_completion_tokens=16,
        reasoning_prefill=((0, 35, 0), "tokens"),
        disaggregates=True,
        messages_connectors=("nixl",),
        obeys_transfer_fields=True,
        deep_check_paths=("/health_generate", "/is_sleeping", "/health"),
        sleep_routes=("/sleep?level=1", "/wake_up"),
        adapter_routes=("/v1/load_lora_adapter", "/v1/unload_lora_adapter"),
    ),
    "sglang": EngineProfile(
        name="sglang",
        title="SGLang",
        chat_style=ChatStyle(
            part_separator=" ",
            keeps_tool_field_order=True,
            shows_only_chosen_tools=True,
            messages=MessagesStyle(
                drops_billing_block=False,
                system_separator="\n",
                late_system_separator=" ",
                result_separator=" ",
                late_system_tags=("<system>", "</system>"),
                default_strict=False,
            ),
        ),
        capabilities=HTTP_API | CONTINUES_CHAT,
        default_completion_tokens=16,
        reasoning_prefill=((1, 0, 0), "text"),
        disaggregates=True,
        local_prefill=False,
        obeys_transfer_fields=True,
        rank_fields=(((0, 5, 10), "routed_dp_rank"), ((0, 0, 0), "data_parallel_rank")),
        reports_ranks=True,
        probe_paths=("/ready", "/v1/models"),  # Its `/health` generates a token.
        deep_check_paths=("/health_generate",),
        idle_check_paths=("/server_info", "/get_server_info"),
        sleep_routes=("/release_memory_occupation", "/resume_memory_occupation"),
        adapter_routes=("/load_lora_adapter", "/unload_lora_adapter"),
        admin_key_flag="--admin-api-key",
        adapter_needs_base=True,
        lora_path_routes=(b"/generate", b"/encode", b"/classify"),
        routes_without_adapters=(b"/v1/classify", b"/v1/rerank", b"/v1/audio/transcriptions", b"/v1/realtime"),
    ),
    "trtllm": EngineProfile(
        name="trtllm",
        title="TensorRT-LLM",
        refused_fields=frozenset(
            {"metadata", "parallel_tool_calls", "prediction", "prompt_cache_key", "prompt_cache_retention"}
            | {"safety_identifier", "service_tier", "store", "verbosity"}
        ),
        fractional_priority=True,
        tokenize=TokenizeRoute(path=b"/_internal/tokenize"),
        default_completion_tokens=16,
        disaggregates=True,
        obeys_transfer_fields=True,
    ),
    "lightllm": EngineProfile(
        name="lightllm", title="LightLLM", tokenize=TokenizeRoute(path=b"/tokens", text_field="text")
    ),
    "llamacpp": EngineProfile(
        name="llamacpp",
        title="llama.cpp",
        capabilities=HTTP_API | CONTINUES_CHAT,
        tokenize=TokenizeRoute(text_field="content"),
        reasoning_prefill=((0, 0, 0), "message"),  # Its `/apply-template` shows whether a build can.
        deep_check_paths=("/slots",),
        idle_check_paths=(),  # `/slots` would wake a server that has unloaded its model.
        has_long_steps=True,
    ),
    "ollama": EngineProfile(
        name="ollama", title="Ollama", probe_paths=("/api/version", "/v1/models"), default_tag=":latest"
    ),
    "other": EngineProfile(name="other", title="an unknown engine", takes_seed=False),
}


def profile_of(worker: Worker) -> EngineProfile:
    """The rules that a worker follows: those of its configured dialect, or else of its engine."""
    spec = worker.spec
    if spec.kind == "generator":
        return GENERATOR
    engine = _engine_of(worker)
    # `--dialect` applies to the whole fleet, so it does not override the known engine of an ordinary worker.
    if spec.dialect == "auto" or (spec.role == "any" and engine != "other"):
        return PROFILES[engine]
    return PROFILES[spec.dialect]


def capabilities_of(worker: Worker) -> Capabilities:
    """Derived from the worker rather than sent with it, so that a topology from an older coordinator serves too."""
    spec = worker.spec
    if spec.kind == "generator":
        return GENERATOR.capabilities
    # Only the engine itself counts here, and not a dialect: an engine that cannot continue a chat repeats it.
    capabilities = PROFILES[_engine_of(worker)].capabilities
    if spec.continue_chat is None:
        return capabilities
    return capabilities | CONTINUES_CHAT if spec.continue_chat else capabilities & ~CONTINUES_CHAT


def reasoning_prefill_of(worker: Worker) -> ReasoningPrefill | None:
    """None if the worker is not known to go on with reasoning, since one that cannot would repeat the reasoning."""
    known = PROFILES[_engine_of(worker)].reasoning_prefill
    if known is None or not is_at_least(worker, known[0]):
        return None
    # A KV transfer takes the field that would carry the token ids.
    return None if known[1] == "tokens" and worker.spec.role != "any" else known[1]


def _engine_of(worker: Worker) -> str:
    """A newer coordinator may name an engine that this release has no profile for."""
    engine = worker.spec.engine or worker.facts.engine
    return engine if engine in PROFILES else "other"


def is_at_least(worker: Worker, release: Release) -> bool:
    """Whether the worker's engine is that release or later. An unknown version, or a source build's 0.0.0, is."""
    numbers = re.match(r"v?(\d+)\.(\d+)\.(\d+)", worker.facts.version)
    return numbers is None or not (0, 1, 0) <= tuple(map(int, numbers.groups())) < release
