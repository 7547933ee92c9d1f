"""LightLLM 1.2.0 under P/D: a `pd_master`, and nodes that serve nobody else."""

from aiohttp import web

from tests.support.standins.model import MODEL, Completion
from tests.support.standins.server import SERIALS, Rejected, StandIn, require


class LightllmNode(StandIn):
    model_card = (("owned_by", "lightllm"),)

    def routes(self):
        return {
            "/health": {"message": "Ok"},
            "/liveness": {"status": "ok"},
            "/readiness": {"status": "ok"},
            "/get_server_info": {"run_mode": self.role, "model_name": MODEL, "tp": 1, "dp": 1},
            "/get_model_name": {"model_name": MODEL},
        }

    def error_body(self, message, status):
        return {"error": {"message": message, "type": "BadRequestError", "param": None, "code": status}}

    async def infer(self, seen):
        raise Rejected("service in pd mode dont recv reqs from http interface", 417)


class LightllmMaster(LightllmNode):
    """It is alive from the start, and healthy once `has_nodes` says that its nodes have registered."""

    def __init__(self, has_nodes=True):
        super().__init__("pd_master")
        self.has_nodes = has_nodes

    def routes(self):
        state = {"message": "Ok" if self.has_nodes else "Error", "pd_nodes_ready": self.has_nodes}
        health = web.json_response(state, status=200 if self.has_nodes else 503)
        return {**super().routes(), "/health": health, "/readiness": health}

    async def infer(self, seen):
        require(self.has_nodes, "server is busy", 429)
        prompt = seen.body.get("prompt", "")
        require(isinstance(prompt, str) or all(isinstance(item, str) for item in prompt), "prompts must be strings")
        return await self.send(seen, Completion(seen.path, seen.body, next(SERIALS)))
