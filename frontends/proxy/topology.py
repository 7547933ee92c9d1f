"""The last topology, arranged for the request path."""

from collections.abc import Collection, Iterator

from frontends.api.errors import ApiError
from ipc.admission.eligibility import serving_role, workers_by_model, workers_for_role
from ipc.engines import TOKEN_API, Capabilities, capabilities_of, profile_of
from ipc.routing_key import namespace
from ipc.workers import PREFILL, ModelStatus, Topology, Worker

# For a topology from an earlier release, which knows a model only by its workers.
_UNKNOWN_STATUS = ModelStatus(state="unknown")


class ModelNotListedYet(ApiError):
    """No known model has the name, but an engine that is still loading may turn out to serve it."""

    def __init__(self, message: str) -> None:
        super().__init__(503, message, code="no_worker", retry_after=1)


class ModelView:
    """One model with its workers, in any state. It may have none."""

    __slots__ = (
        "name",
        "base",
        "seed",
        "token_block",
        "serving",
        "prefill",
        "role",
        "capabilities",
        "supervised",
        "tokenizes",
        "status",
        "is_ready",
        "is_coming",
        "fallbacks",
    )

    def __init__(self, name: str, workers: list[Worker], token_block: int, status: ModelStatus) -> None:
        self.name = name
        self.status = status
        self.fallbacks: tuple[str, ...] = ()
        # For a LoRA adapter, the model that it adapts.
        self.base = next((worker.adapters[name] for worker in workers if name in worker.adapters), status.base or None)
        self.seed = namespace(name)
        self.token_block = token_block  # not 0: requests are keyed by token ids
        self.serving = workers_for_role(workers, "any")  # those that can give the answer
        self.prefill = [worker for worker in workers if worker.spec.role == PREFILL]
        self.role = serving_role(workers)  # the role to select a serving worker by
        self.capabilities = 0  # what at least one serving worker has
        for worker in self.serving:
            self.capabilities |= capabilities_of(worker)
        self.supervised = any(worker.spec.supervised for worker in self.serving)  # A missing worker is expected back.
        self.tokenizes = bool(token_block or self.capabilities & TOKEN_API)
        self.is_coming = status.is_coming
        self.is_ready = any_healthy(self.serving, ()) and not self.is_coming


class TopologyView:
    def __init__(self, aliases: dict[str, str]) -> None:
        self.aliases = aliases
        self.current = Topology()
        self.workers: dict[str, Worker] = {}
        self.capabilities: dict[str, Capabilities] = {}  # of those workers
        self.models: dict[str, ModelView] = {}
        self.unresponsive: set[str] = set()
        # Worker ids, each with a route that the worker has just answered with a 404.
        self.missing_routes: set[tuple[str, str]] = set()
        self.forwards_keys = False  # whether any worker gets clients' keys
        self.weights: dict[str, dict[str, float]] = {}  # of each weighted alias's models that exist
        self._own_aliases = aliases
        self._own_weights: dict[str, dict[str, float]] = {}
        self._fallbacks: dict[str, tuple[str, ...]] = {}
        self._spellings: dict[str, str] = {}  # every name that an engine takes, with the name that it lists

    def set_names(
        self, aliases: dict[str, str], weights: dict[str, dict[str, float]], fallbacks: dict[str, tuple[str, ...]]
    ) -> None:
        self._own_aliases = aliases
        self._own_weights = weights
        self._fallbacks = fallbacks
        self.update(self.current)

    def update(self, topology: Topology) -> None:
        self.current = topology
        self.missing_routes.clear()  # A worker may have been replaced by a later release.
        self.workers = {worker.spec.id: worker for worker in topology.workers}
        self.capabilities = {name: capabilities_of(worker) for name, worker in self.workers.items()}
        self.unresponsive = {worker.spec.id for worker in topology.workers if worker.unresponsive}
        self.forwards_keys = any(worker.spec.forward_client_key for worker in topology.workers)
        self.models = {
            name: ModelView(
                name, workers, topology.token_blocks.get(name, 0), topology.models.get(name, _UNKNOWN_STATUS)
            )
            for name, workers in workers_by_model(topology.workers, topology.models).items()
        }
        self._spellings = {other: name for name, model in self.models.items() for other in _other_names(model)}
        self._spellings |= {name: name for name in self.models}
        self.aliases = {
            alias: self._spellings.get(name) or topology.aliases.get(alias, name)
            for alias, name in self._own_aliases.items()
        }
        self._link_fallbacks()
        self._link_weights()

    def _link_fallbacks(self) -> None:
        for name, chain in self._fallbacks.items():
            existing = tuple(self._spellings[other] for other in chain if other in self._spellings)
            if name in self._spellings:
                self.models[self._spellings[name]].fallbacks = existing
            elif existing:  # An upstream that has never answered has not named its model, which still falls back.
                self.models[name] = ModelView(name, [], 0, ModelStatus(state="unavailable"))
                self.models[name].fallbacks = existing
                self._spellings[name] = name

    def _link_weights(self) -> None:
        self.weights = {}
        for alias, weights in self._own_weights.items():
            existing = {self._spellings[name]: weight for name, weight in weights.items() if name in self._spellings}
            if any(existing.values()):
                self.weights[alias] = existing
                self.aliases[alias] = max(existing, key=existing.__getitem__)

    def is_working(self, worker_id: str) -> bool:
        """False if probes find fault with the worker, or if it has left the fleet, so that nothing probes it."""
        worker = self.workers.get(worker_id)
        return worker is not None and worker.state != "unhealthy"

    def is_coming(self, name: str) -> bool:
        return name in self.models and self.models[name].is_coming

    def names(self) -> list[str]:
        aliases = (alias for alias, name in self.aliases.items() if name in self.models and alias not in self.models)
        return [*self.models, *aliases]

    def own_name(self, name: str) -> str:
        """The name under which the model is listed, for any of its spellings."""
        return self._spellings.get(name, name)

    def models_behind(self, name: str | None) -> list[str]:
        """The models that may answer a request for this name, fallbacks aside."""
        if name in self.weights:
            return list(self.weights[name])
        return [model.name] if name and (model := self.find(name)) else []

    def default_models(self) -> list[ModelView]:
        """A request that names no model gets one of these, if there is only one."""
        return [model for model in self.models.values() if not model.base] or list(self.models.values())

    def find(self, name: str) -> ModelView | None:
        """The model that has this name, alias or other spelling."""
        return self.models.get(self._spellings.get(self.aliases.get(name, name), ""))

    def resolve(self, name: str | None) -> ModelView:
        """Like `find`, but no name means the only model that is not an adapter. Raises `ApiError`."""
        if name and (model := self.find(name)):
            return model
        unlisted = self.current.unlisted
        if unlisted and (name or not self.models):
            raise _not_listed(name, unlisted)
        if not self.models:
            raise ApiError(503, "No worker is ready yet.", code="no_worker", retry_after=1)
        defaults = self.default_models()
        if not name and len(defaults) == 1:
            return defaults[0]
        known = ", ".join(self.names())
        if not name:
            raise ApiError(400, f"Set `model` to one of: {known}.", param="model")
        message = f"The model {name[:200]!r} does not exist. Known models: {known}."
        raise ApiError(404, message, code="model_not_found", param="model")


def _not_listed(name: str | None, engine: ModelStatus) -> ApiError:
    asked = f"The model {name[:200]!r} is not known." if name else "No model is known yet."
    if engine.is_coming:
        return ModelNotListedYet(f"{asked} An engine that has not named its models is still loading.")
    message = f"{asked} An engine failed before it named its models: {engine.detail}"
    return ApiError(503, message, code="model_failed", retry_after=5)


def _other_names(model: ModelView) -> Iterator[str]:
    name = model.name
    if model.base:
        yield f"{model.base}:{name}"
    for tag in {profile_of(worker).default_tag for worker in model.serving} - {""}:
        yield name.removesuffix(tag) if ":" in name else name + tag


def meets(worker: Worker, requires: Capabilities) -> bool:
    return capabilities_of(worker) & requires == requires


def any_healthy(workers: list[Worker], exclude: Collection[str], requires: Capabilities = 0) -> bool:
    return any(
        worker.state == "healthy" and worker.spec.id not in exclude and meets(worker, requires) for worker in workers
    )
