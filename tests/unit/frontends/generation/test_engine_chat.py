"""Token keys for HTTP engines. The real tests hold them to vLLM and SGLang, with a template of one kind."""

import json
from random import Random

import pytest
from msgspec.structs import replace

from frontends.api.completions import CHAT
from frontends.api.messages.endpoint import MESSAGES
from frontends.generation.engine_chat import engine_chat
from frontends.generation.text.template import ChatTemplate
from frontends.generation.tokenizer import LocalTokenizer
from frontends.proxy.request import ProxyRequest
from ipc.engines import PROFILES, ChatStyle
from ipc.settings.generation import LocalModel
from tests.support.agent_traffic import Agent, Session, messages_body

VLLM = PROFILES["vllm"].chat_style
SGLANG = PROFILES["sglang"].chat_style
STRINGS = ChatTemplate("{% for m in messages %}{{ m.role + m.content }}{% endfor %}", {})
SYSTEM_FIRST = ChatTemplate(
    "{% for m in messages %}{{ raise_exception('no') if m.role == 'system' and not loop.first }}"
    "{% if m.content is string %}{{ m.content }}{% else %}{% for p in m.content %}{{ p.text }}{% endfor %}{% endif %}"
    "{% endfor %}",
    {},
)
BILLING = "x-anthropic-billing-header: cch=1;"


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


def user(content):
    return {"role": "user", "content": content}


@pytest.fixture
def key_of(model_dir):
    tokenizer = LocalTokenizer([LocalModel(name="m", directory=str(model_dir))], None)

    def key_of(endpoint, body, styles=(VLLM,)):
        request = ProxyRequest(1, endpoint, "", b"POST", endpoint.path, b"", b"", json.dumps(body).encode())
        return tokenizer.token_key(replace(request, model="m"), 16, list(styles))

    return key_of


@pytest.mark.parametrize(
    ("style", "template", "expected"),
    [
        (VLLM, STRINGS, [("system", "ab"), ("user", "c\nd"), ("system", "e")]),
        (VLLM, SYSTEM_FIRST, [("system", "abe"), ("user", "cd")]),
        (SGLANG, STRINGS, [("system", f"{BILLING}\na\nb"), ("user", "c d"), ("system", "e")]),
        (SGLANG, SYSTEM_FIRST, [("system", f"{BILLING}\na\nb"), ("user", "cd<system>e</system>")]),
        (ChatStyle(), STRINGS, [("system", "ab"), ("user", "c\nd\ne")]),
    ],
)
def test_system_text_and_parts_go_where_each_engine_puts_them(style, template, expected):
    body = {"system": parts(BILLING, "a", "b"), "messages": [user(parts("c", "d")), {"role": "system", "content": "e"}]}
    chat = engine_chat(json.dumps(body).encode(), style, template, is_messages=True)
    assert [(message["role"], message["content"]) for message in chat["messages"]] == expected


def test_the_template_gets_the_effort_and_the_documents():
    body = {"messages": [user("a")], "reasoning_effort": "none", "documents": [{"text": "b"}]}
    variables = engine_chat(json.dumps(body).encode(), VLLM, STRINGS, is_messages=False)["chat_template_kwargs"]
    assert variables == {"reasoning_effort": "none", "enable_thinking": False, "documents": [{"text": "b"}]}


async def test_each_request_of_an_agent_repeats_the_key_of_the_one_before(key_of):
    session = Session(Agent(Random(0), 300, 300), Random(0), 200)
    before = await key_of(MESSAGES, messages_body(session, "m"))
    for _ in range(8):
        session.add_turn()
        key = await key_of(MESSAGES, messages_body(session, "m"))
        assert key.block_hashes[: len(before.block_hashes)] == before.block_hashes
        assert not key.approximate
        before = key


async def test_a_first_image_keeps_the_conversations_key_and_counts_for_what_it_costs(key_of):
    earlier = [user("word " * 50), {"role": "assistant", "content": "Show me."}]
    image = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "QUJD" * 50_000}}
    before = await key_of(MESSAGES, {"messages": [*earlier, user("No.")]})
    after = await key_of(MESSAGES, {"messages": [*earlier, user([image])]})
    assert after.block_hashes[:10] == before.block_hashes[:10]
    assert 1000 < after.num_tokens - before.num_tokens < 2500  # The tiny tokenizer splits even short words.
    assert (before.approximate, after.approximate) == (False, True)


async def test_a_key_is_approximate_where_events_cannot_repeat_it(key_of):
    plain = {"messages": [user("word " * 50)]}
    assert not (await key_of(CHAT, plain, [VLLM, SGLANG])).approximate
    assert (await key_of(CHAT, {"messages": [user(parts("a", "b"))]}, [VLLM, SGLANG])).approximate
    apart = await key_of(CHAT, {**plain, "extra_key": "tenant"})
    assert apart.approximate
    assert apart.block_hashes[0] != (await key_of(CHAT, plain)).block_hashes[0]


@pytest.mark.parametrize("endpoint", [CHAT, MESSAGES])
@pytest.mark.parametrize(
    "fields",
    [
        *({"messages": messages} for messages in (None, 7, [], [7], [{}], [user([7])], [user([{"type": []}, 7])])),
        *({"tools": tools} for tools in (7, [7], [{"name": 7}])),
        {"chat_template_kwargs": 7},
    ],
)
async def test_a_body_that_cannot_be_read_has_no_token_key(key_of, endpoint, fields):
    assert await key_of(endpoint, {"messages": [user("a")], **fields}, [SGLANG]) is None
