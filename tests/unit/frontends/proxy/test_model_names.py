"""Which model a request gets, and what its worker is told."""

import pytest
from msgspec.structs import replace

from frontends.api.request_fields import with_model
from ipc.settings.frontend import RelaySettings
from ipc.workers import EngineFacts
from tests.support.proxy_rig import CHAT, Rig, engine


def holder(name, kind, *adapters):
    return replace(engine(name, kind), models=("m", *adapters), adapters=dict.fromkeys(adapters, "m"))


def ollama(*models):
    return replace(engine("o"), models=models, facts=EngineFacts(profile="ollama"))


@pytest.mark.parametrize("given", [{}, {"model": None}, {"model": ""}])
@pytest.mark.parametrize("path", [CHAT, "/v1/embeddings", "/v1/messages"])
async def test_a_left_out_model_is_filled_in_with_the_only_base_model(given, path):
    rig = Rig(holder("a", "vllm", "sql"))
    await rig.post({**given, "seed": 2**63 - 1}, path)
    assert (await rig.sent()).json() == {"model": "m", "seed": 2**63 - 1}


@pytest.mark.parametrize("path", ["/generate", "/custom"])
async def test_an_api_that_may_have_no_model_field_gets_none(path):
    rig = Rig(holder("a", "sglang", "sql"), relay=RelaySettings(extra_routes=("/custom",)))
    await rig.post({"text": "a"}, path)
    assert (await rig.sent()).body == b'{"text": "a"}'


def test_a_form_gets_its_left_out_model():
    upload = b'--B\r\nContent-Disposition: form-data; name="file"\r\n\r\n\x00\xff\r\n--B--\r\n'
    body = with_model(b"content-type: multipart/form-data; boundary=B\r\n", upload, "m")
    assert body == b'--B\r\nContent-Disposition: form-data; name="model"\r\n\r\nm\r\n' + upload


@pytest.mark.parametrize(
    ("listed", "asked", "sent"),
    [
        (["smol:latest"], "smol", "smol:latest"),
        (["smol:latest"], "alias", "smol:latest"),
        (["smol"], "smol:latest", "smol"),
        (["smol", "smol:latest"], "smol", "smol"),
    ],
)
async def test_ollamas_default_tag_is_optional(listed, asked, sent):
    rig = Rig(ollama(*listed), aliases={"alias": "smol"})
    await rig.post({"model": asked})
    assert (await rig.sent()).json()["model"] == sent


@pytest.mark.parametrize("worker", [ollama("smol:8b"), replace(engine("a"), models=("smol:latest",))])
async def test_no_other_tag_and_no_other_engines_tag_is_optional(worker):
    assert (await Rig(worker).post({"model": "smol"})).status == 404


@pytest.mark.parametrize(
    "asked",
    [
        {"model": "sql"},
        {"model": "m:sql"},
        {"model": "alias"},
        {"model": "m", "lora_path": "sql"},
        {"lora_path": "sql"},
    ],
)
@pytest.mark.parametrize(
    ("kind", "path", "sent"),
    [
        ("vllm", CHAT, {"model": "sql"}),
        ("sglang", CHAT, {"model": "m:sql"}),
        ("sglang", "/generate", {"lora_path": "sql"}),
    ],
)
async def test_every_spelling_of_an_adapter_reaches_its_holder_in_the_engines_own(asked, kind, path, sent):
    rig = Rig(holder("a", kind), holder("b", kind, "sql"), aliases={"alias": "m:sql"})
    for _ in range(2):
        await rig.post(asked, path)
    assert [(each.worker, each.json()) for each in rig.running] == [("b", sent)] * 2


async def test_a_batch_keeps_its_own_adapters_and_goes_where_the_rarest_is():
    rig = Rig(holder("a", "sglang", "sql"), holder("b", "sglang", "sql", "law"))
    body = {"model": "m", "prompt": ["a", "b", "c"], "lora_path": ["sql", None, "law"]}
    for _ in range(2):
        await rig.post(body, "/v1/completions")
    assert [(each.worker, each.json()) for each in rig.running] == [("b", body)] * 2


async def test_an_unknown_lora_path_is_left_for_the_engine_to_refuse():
    rig = Rig(holder("a", "sglang", "sql"))
    await rig.post({"model": "m", "lora_path": "law"})
    assert (await rig.sent()).json() == {"model": "m", "lora_path": "law"}


async def test_an_adapter_is_refused_on_a_route_where_the_base_model_would_answer():
    client = await Rig(holder("a", "sglang", "sql")).post({"model": "sql"}, "/v1/rerank")
    assert client.status == 400
    assert "cannot apply the LoRA adapter 'sql'" in client.json()["error"]["message"]
