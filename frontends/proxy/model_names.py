"""Writes a request's model into its body, in the spelling that one worker obeys."""

from frontends.api.errors import ApiError
from frontends.api.request_fields import with_model
from frontends.http import json_body
from frontends.proxy.request import ProxyRequest
from ipc.engines import profile_of
from ipc.workers import Worker


def check_adapter_applies(request: ProxyRequest, worker: Worker) -> None:
    """Raises `ApiError` where the worker would silently answer from the base model."""
    profile = profile_of(worker)
    if request.model in worker.adapters and request.path in profile.routes_without_adapters:
        message = f"{profile.title} cannot apply the LoRA adapter {request.model!r} on {request.route}."
        raise ApiError(400, message, param="model")


def body_naming_model(request: ProxyRequest, worker: Worker) -> bytes:
    """Raises `ApiError`, and `ValueError` or `RecursionError` for a body that cannot be read."""
    model = request.model
    base = worker.adapters.get(model)
    profile = profile_of(worker)
    if base is None or not profile.adapter_needs_base:
        return with_model(request.headers, request.body, model)
    check_adapter_applies(request, worker)
    if isinstance(json_body.value_of(json_body.fields_or_none(request.body) or {}, "lora_path"), list):
        # An adapter in `model` would override the batch's own adapters.
        return with_model(request.headers, request.body, base)
    if request.path in profile.lora_path_routes:
        return json_body.edit(request.body, {"lora_path": model}, remove=["model"])
    return with_model(request.headers, request.body, f"{base}:{model}")
