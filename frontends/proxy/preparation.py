"""What a request needs before a worker is chosen, when its model is tokenized in the frontend."""

from typing import TYPE_CHECKING

from frontends.api.errors import ApiError
from frontends.proxy.ports import CHAT, COMPLETIONS, TOKENIZE, ProxyRequest
from frontends.proxy.topology import ModelView

if TYPE_CHECKING:
    from frontends.generation.backend import GeneratorBackend


async def prepare(
    call: ProxyRequest, route: str, model: ModelView, generators: "GeneratorBackend | None"
) -> bytes | None:
    """Tokenizes the call. Returns the whole reply instead, if no worker is needed for it."""
    generative = call.path in (CHAT, COMPLETIONS)
    if model.generator_ids and generators and call.path == TOKENIZE:
        return await generators.tokenize(call)
    if model.generator_ids and generators and generative:
        await generators.prepare(call)
    elif not model.engine_ids and generative:
        raise ApiError(503, f"This node has no tokenizer for {model.name!r}; start it with that `--model`.")
    elif not model.engine_ids:
        raise ApiError(404, f"{model.name!r} runs on generators, which do not serve {route}.", param="model")
    elif generators and generative and model.token_block:
        await generators.key_by_tokens(call, model.token_block)
    call.key.conversation_id = call.conversation
    return None
