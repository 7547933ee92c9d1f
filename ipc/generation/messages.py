"""What frontends and generators say to each other. The proxy passes it on unread.

A stream is one sequence of tokens. It starts with a `Submit` and gets `Delta`s, exactly one of which has an
`end`. Each ZMQ message is a list: all that one loop turn or engine step has for one peer.

A generator sends no more than a stream's credit, so no queue on the way can grow without bound and a slow
client holds back its own stream only.

The version is `ipc.wire.WIRE_VERSION`, checked when a peer joins. A one-shot call (an embedding, an image) is a
stream with another `task`, whose result comes in pieces of `data` that each cost one credit.
"""

from enum import IntEnum
from typing import Literal

from msgspec import Struct

PROXY_SOCKET = "proxy.sock"
GENERATE = "generate"
# The same, with `Constraints` as its payload. A generator that is too old for those refuses the task by its name.
GENERATE_CONSTRAINED = "generate_constrained"
# Tokens that a stream may have under way to its frontend.
WINDOW = 256
MAX_TOP_LOGPROBS = 20


class _Message(Struct, array_like=True, gc=False):
    pass


class _HashableMessage(Struct, array_like=True, frozen=True):
    pass


class Sampling(_Message, kw_only=True):
    """Sampling parameters. Given these, the token at a position depends only on the tokens before it."""

    max_tokens: int  # of the whole output, `Submit.output` included
    seed: int = 0  # unsigned, 64 bits
    temperature: float = 1.0  # 0: greedy
    top_p: float = 1.0
    top_k: int = 0  # 0: off
    min_p: float = 0.0
    presence_penalty: float = 0.0  # over the output
    frequency_penalty: float = 0.0  # over the output
    repetition_penalty: float = 1.0  # over prompt and output
    logit_bias: dict[int, float] = {}
    logprobs: int | None = None  # how many alternatives to report; None: no log-probabilities at all
    ignore_eos: bool = False
    # Includes the model's end tokens, unless `ignore_eos` is set. The token that stops a stream is sent too.
    stop_token_ids: list[int] = []


class GrammarPart(_HashableMessage, frozen=True):
    """A client's own grammar. A `choice` is a JSON list of strings, and a `grammar` is in GBNF or Lark."""

    syntax: Literal["json_schema", "regex", "choice", "grammar"]
    text: str


class Grammar(_HashableMessage, frozen=True):
    """What the whole output must match."""

    param: str  # the request's parameter that errors name
    rules: str  # in llguidance's Lark; they refer to the parts as `@part0`, `@part1` and so on
    parts: tuple[GrammarPart, ...] = ()


class Constraints(_Message):
    """Which tokens may be sampled. A stop token may come wherever the output so far matches the grammar."""

    min_tokens: int = 0  # No stop token comes before this many others, unless the grammar allows nothing else.
    grammar: Grammar | None = None


class Transfer(_Message, kw_only=True):
    """One side of a KV hand-off. The prefill side yields no tokens, and ends with `End.STOP` once it is done."""

    leg: Literal["prefill", "decode"]
    id: int
    part: int = 0  # A request with several sequences has one transfer for each, under the same id.
    peer: str  # the other generator's worker id
    peer_endpoint: str = ""  # its `WorkerSpec.kv_endpoint`


class Submit(_Message, tag=1, kw_only=True):
    """Starts a stream, or resumes one after `output`."""

    stream: int  # unique among this frontend's streams
    request_id: int = 0  # for logs
    prompt: list[int]
    output: list[int] = []  # what an earlier attempt generated; the stream goes on after it
    sampling: Sampling
    cache_salt: str = ""
    priority: int = 0  # lower goes first
    transfer: Transfer | None = None
    credit: int = WINDOW
    task: str = GENERATE
    payload: bytes = b""  # the input of a task other than `GENERATE`, in msgpack


class Credit(_Message, tag=2):
    """Lets the generator send `amount` more tokens on a stream."""

    stream: int
    amount: int


class Cancel(_Message, tag=3):
    """Ends a stream whose output is no longer wanted."""

    stream: int


ToGenerator = Submit | Credit | Cancel


class End(IntEnum):
    """How a stream ended."""

    STOP = 1
    LENGTH = 2
    CANCELLED = 3
    FAILED = 4  # The generator's fault.
    REJECTED = 5  # The request's fault: no other generator would take it either.
    BUSY = 6  # Not taken, as the queue is full.
    PEER_FAILED = 7  # The other side of the KV transfer went away or never came.
    STOPPING = 8  # Not taken, as the generator is draining.


class Logprobs(_Message):
    """The log-probabilities of one sampled token and of its alternatives, likeliest first."""

    logprob: float
    top_tokens: list[int] = []
    top_logprobs: list[float] = []


class Delta(_Message):
    """What a stream has produced since its last delta."""

    stream: int
    tokens: list[int] = []
    cached_tokens: int = 0  # the leading tokens that did not have to be computed
    logprobs: list[Logprobs] | None = None  # one for each token
    end: End | None = None
    error: str = ""  # why it failed; a client may read it
    data: bytes = b""
