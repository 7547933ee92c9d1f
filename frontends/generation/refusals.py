"""Why a request for a model on generators cannot be tokenized. This module loads no tokenizer library."""

from frontends.api.completions import CompletionsEndpoint
from frontends.api.endpoint import Endpoint
from frontends.api.errors import ApiError
from frontends.proxy.request import ProxyRequest
from ipc.engines import ChatStyle


def is_served(endpoint: Endpoint) -> bool:
    return isinstance(endpoint, CompletionsEndpoint) or endpoint.translation is not None


def refusal(request: ProxyRequest) -> ApiError:
    if is_served(request.endpoint):
        return ApiError(503, f"This node has no tokenizer for {request.model!r}; start it with that `--model`.")
    return ApiError(404, f"{request.model!r} runs on generators, which do not serve {request.route}.", param="model")


class NoTokenizer:
    """The `Tokenizer` of a frontend that has no model's files."""

    async def for_generators(self, request: ProxyRequest) -> ProxyRequest:
        raise refusal(request)

    async def token_key(self, request: ProxyRequest, block_tokens: int, styles: list[ChatStyle]) -> None:
        return None
