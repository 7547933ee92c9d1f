"""Applies an API key's rules to a request: which models it may reach, its priority, and its cache salt. No I/O."""

from dataclasses import dataclass
from hashlib import sha256

from frontends.api.errors import ApiError
from frontends.api.request_fields import RequestFields, small_value
from frontends.http.json_body import fields_or_none
from frontends.proxy.topology import TopologyView


@dataclass(frozen=True, slots=True)
class RequestRules:
    """The rules of a key that has any. A request with another key carries None, and skips all of this."""

    models: tuple[str, ...] | None
    priority: int | None
    salts_cache: bool

    def may_reach(self, model: str, asked: str | None, topology: TopologyView) -> bool:
        """A listed alias opens its own models, but only to the requests that name it."""
        if self.models is None:
            return True
        if asked in self.models and model in topology.models_behind(asked):
            return True
        return any(topology.own_name(name) == model for name in self.models)

    def may_ask_for(self, name: str, topology: TopologyView) -> bool:
        behind = topology.models_behind(name)
        if self.models is None or name in self.models:
            return True
        return bool(behind) and all(self.may_reach(model, name, topology) for model in behind)

    def check(self, name: str | None, topology: TopologyView) -> None:
        """Raises `ApiError`, in the same words whether or not the model exists."""
        if self.models is None:
            return
        if not name:
            name = next((model.name for model in topology.default_models()), "")
            if len(topology.default_models()) != 1 or not self.may_ask_for(name, topology):
                raise ApiError(400, f"Set `model` to one of: {', '.join(self.models)}.", param="model")
        elif not self.may_ask_for(name, topology):
            message = f"This API key may not use the model {name[:200]!r}. Its models are: {', '.join(self.models)}."
            raise ApiError(403, message, code="model_not_allowed", param="model")
        elif topology.models and not (topology.models_behind(name) or topology.current.unlisted):
            raise ApiError(404, f"The model {name[:200]!r} does not exist.", code="model_not_found", param="model")

    def check_spelling(self, body: bytes) -> None:
        """An engine written in Go would take `Model` for `model`. Raises `ApiError`."""
        for name in (fields_or_none(body) or ()) if self.models else ():
            if name != "model" and name.lower() == "model":
                raise ApiError(400, f"Write `model` in lower case, not {name!r}.", param="model")

    def check_adapters(self, fields: RequestFields, topology: TopologyView) -> None:
        """`lora_path` is another way to name a model. Raises `ApiError`."""
        chosen = small_value(fields.lora_path) if fields.lora_path else None
        for name in filter(None, chosen if isinstance(chosen, list) else [chosen]):
            self.check(str(name), topology)


def salt_of(key_name: str, own_salt: object) -> str:
    """No salt that a client picks can equal that of another key."""
    return sha256(f"{key_name}\0{own_salt or ''}".encode(errors="surrogatepass")).hexdigest()[:32]
