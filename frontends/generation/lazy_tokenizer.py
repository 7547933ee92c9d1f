"""A frontend's `Tokenizer`. It loads no tokenizer library until the frontend is told of a model that needs one."""

from typing import TYPE_CHECKING

from frontends.generation.refusals import refusal
from frontends.proxy.request import ProxyRequest
from ipc.engines import ChatStyle
from ipc.routing_key import RoutingKey
from ipc.settings.generation import LocalModel

if TYPE_CHECKING:
    from frontends.generation.tokenizer import LocalTokenizer


class LazyTokenizer:
    def __init__(self, local_proxy: str, proxy_timeout: float, secret: str) -> None:
        self._local_proxy = local_proxy
        self._proxy_timeout = proxy_timeout
        self._secret = secret
        self._tokenizer: LocalTokenizer | None = None

    def set_models(self, models: tuple[LocalModel, ...]) -> None:
        if models and self._tokenizer is None:
            from frontends.generation import tokenizer
            from ipc.generation.proxies import Proxies

            self._proxies = Proxies(self._local_proxy, self._proxy_timeout, self._secret)
            self._tokenizer = tokenizer.LocalTokenizer((), self._proxies)
        if self._tokenizer:
            self._tokenizer.models.set_models(models)
        if any(model.generated for model in models):
            self._proxies.connect()

    def close(self) -> None:
        if self._tokenizer:
            self._tokenizer.close()

    async def for_generators(self, request: ProxyRequest) -> ProxyRequest | bytes:
        if self._tokenizer is None:
            raise refusal(request)
        return await self._tokenizer.for_generators(request)

    async def token_key(self, request: ProxyRequest, block_tokens: int, styles: list[ChatStyle]) -> RoutingKey | None:
        return await self._tokenizer.token_key(request, block_tokens, styles) if self._tokenizer else None
