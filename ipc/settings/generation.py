"""Settings of the generation path: the model that frontends tokenize for, and the proxy."""

from msgspec import Struct


class LocalModel(Struct, frozen=True, kw_only=True):
    """A model whose tokenizer is on this machine."""

    name: str  # as clients ask for it
    directory: str  # holds tokenizer.json and, for generators, config.json
    max_context: int | None = None  # None: the model's own
    generated: bool = True  # False: only HTTP engines serve it, and the tokenizer is for routing


class ProxySettings(Struct, frozen=True, kw_only=True):
    """All that the proxy is given at its start."""

    listen: str = ""  # `tcp://ADDRESS:PORT` for the frontends of other nodes; empty on a single machine
    secret: str = ""  # the cluster's; it may be empty only while `listen` is on loopback
    allow: tuple[str, ...] = ()  # the networks that those frontends may come from; empty: any
