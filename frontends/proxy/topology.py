"""The last topology, arranged for the request path."""

from dataclasses import dataclass, field

from frontends.api.errors import ApiError
from ipc.routing_key import namespace
from ipc.workers import Role, Topology, Worker


@dataclass(slots=True)
class ModelView:
    name: str
    seed: int
    token_block: int = 0  # not 0: requests are keyed by token ids
    serving: list[Worker] = field(default_factory=list)  # every worker that can give the answer
    prefill: list[Worker] = field(default_factory=list)
    role: Role = "any"  # what to select `serving` by
    generator_ids: tuple[str, ...] = ()
    engine_ids: tuple[str, ...] = ()
    supervised: bool = False  # a missing worker is expected back

    def pool(self, role: Role) -> list[Worker]:
        return self.prefill if role == "context" else self.serving


class TopologyView:
    def __init__(self, aliases: dict[str, str]) -> None:
        self.aliases = self._own_aliases = aliases
        self.topology = Topology()
        self.workers: dict[str, Worker] = {}
        self.models: dict[str, ModelView] = {}
        self.unresponsive: set[str] = set()

    def update(self, topology: Topology) -> None:
        self.topology = topology
        self.workers = {worker.spec.id: worker for worker in topology.workers}
        self.unresponsive = {worker.spec.id for worker in topology.workers if worker.unresponsive}
        models: dict[str, ModelView] = {}
        for worker in topology.workers:
            for name in worker.models:
                if name not in models:
                    models[name] = ModelView(name, namespace(name), topology.token_blocks.get(name, 0))
                models[name].pool(worker.spec.role).append(worker)
        for model in models.values():
            specs = [worker.spec for worker in model.serving]
            model.role = "generation" if all(spec.role == "generation" for spec in specs) else "any"
            model.generator_ids = tuple(spec.id for spec in specs if spec.kind == "generator")
            model.engine_ids = tuple(spec.id for spec in specs if spec.kind == "http")
            model.supervised = any(spec.supervised for spec in specs)
        self.models = models
        self.aliases = {
            alias: name if name in models else topology.aliases.get(alias, name)
            for alias, name in self._own_aliases.items()
        }

    def names(self) -> list[str]:
        return [*self.models, *(alias for alias, name in self.aliases.items() if name in self.models)]

    def resolve(self, name: str | None) -> ModelView:
        if name and (model := self.models.get(self.aliases.get(name, name))):
            return model
        if not self.models:
            raise ApiError(503, "No worker is ready yet.", code="no_worker", retry_after=1)
        if not name and len(self.models) == 1:
            return next(iter(self.models.values()))
        known = ", ".join(self.names())
        if not name:
            raise ApiError(400, f"Set `model` to one of: {known}.", param="model")
        message = f"The model {name[:200]!r} does not exist. Known models: {known}."
        raise ApiError(404, message, code="model_not_found", param="model")
