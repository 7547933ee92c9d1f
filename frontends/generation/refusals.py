"""Why a request for a model on generators cannot be tokenized. This module loads no tokenizer library."""

from frontends.api.completions import CompletionsEndpoint
from frontends.api.endpoint import Endpoint
from frontends.api.errors import ApiError
from frontends.api.registry import EMBEDDINGS, IMAGE_EDITS, IMAGE_GENERATIONS, RERANKS, VIDEOS
from frontends.proxy.request import ProxyRequest
from ipc.generation.messages import GENERATE
from ipc.generation.tasks import EMBED, IMAGE, RERANK, VIDEO

_TASKS = {
    EMBEDDINGS: EMBED,
    **dict.fromkeys(RERANKS, RERANK),
    IMAGE_GENERATIONS: IMAGE,
    IMAGE_EDITS: IMAGE,
    VIDEOS: VIDEO,
}
_PURPOSES = {
    GENERATE: "generates text: use /v1/chat/completions or /v1/completions",
    EMBED: "makes embeddings: use /v1/embeddings",
    RERANK: "ranks documents: use /v1/rerank",
    IMAGE: "makes images: use /v1/images/generations or /v1/images/edits",
    VIDEO: "makes videos: use /v1/videos",
}


def task_for(endpoint: Endpoint) -> str | None:
    """The task of the models that serve this endpoint on generators. None if none does."""
    if isinstance(endpoint, CompletionsEndpoint) or endpoint.translation is not None:
        return GENERATE
    return _TASKS.get(endpoint)


def refusal(request: ProxyRequest, model_task: str | None = None) -> ApiError:
    """`model_task` is None if this node has no files for the model."""
    if task_for(request.endpoint) is None:
        message = f"{request.model!r} runs on generators, which do not serve {request.route}."
        return ApiError(404, message, param="model")
    if model_task is None:
        return ApiError(503, f"This node has no tokenizer for {request.model!r}; start it with that `--model`.")
    message = f"{request.model!r} does not serve {request.route}. It {_PURPOSES[model_task]}."
    return ApiError(404, message, param="model")
