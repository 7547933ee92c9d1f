"""When a request leaves its model for one of that model's fallbacks, and for which. No I/O."""

from msgspec.structs import replace

from frontends.proxy.request import ProxyRequest
from frontends.proxy.request_parser import parse_request
from frontends.proxy.topology import ModelView, TopologyView
from ipc.engines import HTTP_API


def ready_fallback(request: ProxyRequest, topology: TopologyView) -> ModelView | None:
    """The first fallback that could start on the request now, and so is better than any wait."""
    return next((model for model in _listed(request, topology) if model.is_ready), None)


def fallback_after_error(request: ProxyRequest, status: int, topology: TopologyView) -> ModelView | None:
    """Any other status below 500 is the request's own fault. A fallback that is not loaded is waited for."""
    if status < 500 and status != 429:
        return None
    return next((model for model in _listed(request, topology) if model.is_ready or model.is_coming), None)


def would_wait_for_worker(model: ModelView | None) -> bool:
    """False for a model that is loaded on demand: its requests are meant to wait, and are what has it loaded."""
    return not (model and (model.is_ready or (model.is_coming and model.status.on_demand)))


def for_model(request: ProxyRequest, model: ModelView, topology: TopologyView) -> ProxyRequest:
    """The client's request once more, as if it had named that model. Raises `ApiError`."""
    unprepared = replace(request, requires=HTTP_API, tokenized=None, split=None, fallbacks=(), can_overflow=False)
    return parse_request(unprepared, topology, model)


def for_fallback(request: ProxyRequest, model: ModelView, topology: TopologyView) -> ProxyRequest:
    later = request.fallbacks[request.fallbacks.index(model.name) + 1 :]
    return replace(for_model(request, model, topology), fallbacks=later)


def _listed(request: ProxyRequest, topology: TopologyView) -> list[ModelView]:
    return [topology.models[name] for name in request.fallbacks if name in topology.models]
