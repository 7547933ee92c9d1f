"""From tokens to OpenAI's replies, checked with the official client's own types."""

import json

import pytest
from openai.types import Completion
from openai.types.chat import ChatCompletion, ChatCompletionChunk

from frontends.generation.generation import Generation
from ipc.generation.messages import Delta, End, Logprobs
from tests.support.generator_wire import events, parse_request
from tests.support.tiny_model import EOS_TOKEN_ID

HI = [{"role": "user", "content": "hi"}]


def ids(model, text):
    return model.encode(text, add_special_tokens=False)


def answer(model, outputs, **body):
    """The reply when each choice's generator yields `outputs[index]`, in turns, until it is stopped."""
    request = parse_request(json.dumps({"max_tokens": 99, **body}).encode(), model, chat="messages" in body)
    generation, sent = Generation(7, "tiny", request, model.pieces), b""
    while choices := generation.unfinished():
        for choice in choices:
            token = outputs[choice.index][len(choice.tokens)]
            scores = [Logprobs(-1.5, [EOS_TOKEN_ID, 0], [-0.5, float("-inf")])]
            sent += choice.take(Delta(0, [token], 2, None if choice.sampling.logprobs is None else scores))
    sent += b"".join(generation.ending())
    return events(sent) if request.stream else json.loads(sent)


@pytest.mark.parametrize(
    ("said", "body", "text", "reason", "tokens"),
    [
        (" the fox<|im_end|>", {}, " the fox", "stop", 3),
        (" the fox dogs", {"max_tokens": 2}, " the fox", "length", 2),
        (" the<|im_end|> fox", {"max_tokens": 3, "ignore_eos": True}, " the fox", "length", 3),
        (" the fox dogs", {"stop": "e fo"}, " th", "stop", 2),
        (" the fox dogs", {"stop": ["zz", "e fo"], "include_stop_str_in_output": True}, " the fo", "stop", 2),
        (" the fox dogs", {"stop": "fox", "max_tokens": 2}, " the ", "stop", 2),
        (" the fox dogs", {"stop": "fox jumps", "max_tokens": 2}, " the fox", "length", 2),
        (" the fox<|im_end|>", {"stop": ["", "fox jumps"]}, " the fox", "stop", 3),
        ('"\\🙂語', {"stop": "語"}, '"\\🙂', "stop", 9),
        (" fox fox dogs", {"stop": "fox", "min_tokens": 1}, " fox ", "stop", 2),
        (" the fox dogs", {"stop": "e fo", "min_tokens": 1}, " th", "stop", 2),
        ("a🙂", {"max_tokens": 3}, "a", "length", 3),
    ],
)
def test_streamed_and_whole_replies_agree_in_both_formats(model, said, body, text, reason, tokens):
    outputs = [ids(model, said)]
    chat = ChatCompletion.model_validate(answer(model, outputs, messages=HI, **body))
    completion = Completion.model_validate(answer(model, outputs, prompt="abc", **body))
    assert (chat.choices[0].message.content, chat.choices[0].finish_reason) == (text, reason)
    assert (completion.choices[0].text, completion.choices[0].finish_reason) == (text, reason)
    assert (completion.usage.prompt_tokens, completion.usage.completion_tokens) == (3, tokens)

    *chunks, last = map(ChatCompletionChunk.model_validate, answer(model, outputs, messages=HI, stream=True, **body))
    assert chunks[0].choices[0].delta.role == "assistant"
    assert "".join(chunk.choices[0].delta.content for chunk in chunks) == text
    assert [chunk.choices[0].finish_reason for chunk in chunks] == [None] * tokens + [reason]
    assert (last.choices, last.usage, last.id) == ([], chat.usage, "chatcmpl-7")

    *chunks, last = answer(model, outputs, prompt="abc", stream=True, **body)
    assert "".join(chunk["choices"][0]["text"] for chunk in chunks) == text
    assert Completion.model_validate(last).usage == completion.usage


def test_a_batch_numbers_its_choices_by_prompt_and_counts_each_prompt_once(model):
    outputs = [ids(model, f"{index}" * (index + 1) + "<|im_end|>") for index in range(4)]
    reply = answer(model, outputs, prompt=["abc", ids(model, "wxyz")], n=2, echo=True)
    texts = [(choice["index"], choice["text"]) for choice in reply["choices"]]
    assert texts == [(0, "abc0"), (1, "abc11"), (2, "wxyz222"), (3, "wxyz3333")]
    usage = {"prompt_tokens": 7, "completion_tokens": 14, "total_tokens": 21}
    assert reply["usage"] == {**usage, "prompt_tokens_details": {"cached_tokens": 4}}


def test_a_stream_echoes_its_prompt_once(model):
    *chunks, _ = answer(model, [ids(model, "de")], prompt="abc", echo=True, stream=True, max_tokens=2)
    assert [chunk["choices"][0]["text"] for chunk in chunks] == ["abcd", "e"]


def test_a_character_that_the_prompt_began_is_completed(model):
    tokens = ids(model, "a🙂b")
    assert answer(model, [tokens[3:]], prompt=tokens[:3], max_tokens=3)["choices"][0]["text"] == "🙂b"


def test_chat_logprobs_give_each_tokens_bytes(model):
    body = {"messages": HI, "max_tokens": 3, "logprobs": True, "top_logprobs": 2}
    content = ChatCompletion.model_validate(answer(model, [ids(model, " theé")], **body)).choices[0].logprobs.content
    assert [entry.token for entry in content] == [" the", "bytes:\\xc3", "bytes:\\xa9"]
    assert b"".join(bytes(entry.bytes) for entry in content).decode() == " theé"
    assert [(top.token, top.logprob) for top in content[0].top_logprobs] == [
        ("<|im_end|>", -0.5),
        ("<|endoftext|>", -9999),
    ]
    _, *chunks, _ = answer(model, [ids(model, " theé")], stream=True, **body)
    assert [chunk["choices"][0]["logprobs"]["content"] for chunk in chunks] == [[e.model_dump()] for e in content]


def test_completion_logprobs_give_offsets_and_always_the_sampled_token(model):
    (choice,) = answer(model, [ids(model, " the fox")], prompt="a", max_tokens=2, logprobs=2)["choices"]
    others = {"<|im_end|>": -0.5, "<|endoftext|>": -9999}
    assert choice["logprobs"] == {
        "tokens": [" the", " fox"],
        "token_logprobs": [-1.5, -1.5],
        "top_logprobs": [{**others, " the": -1.5}, {**others, " fox": -1.5}],
        "text_offset": [0, 4],
    }


@pytest.mark.parametrize("body", [{"prompt": "a", "logprobs": 2}, {"messages": HI, "logprobs": True}])
def test_a_long_reply_comes_in_small_pieces_and_has_the_logprobs_of_its_stream(model, body):
    def reply(stream):
        fields = {"max_tokens": 300, "n": 2, "stream": stream, **body}
        generation = Generation(
            7, "tiny", parse_request(json.dumps(fields).encode(), model, chat="messages" in body), model.pieces
        )
        delta = Delta(0, [70] * 300, 0, [Logprobs(-place / 7, [71, 72], [-0.5, -place]) for place in range(300)])
        return [choice.take(delta) for choice in generation.unfinished()], list(generation.ending())

    _, pieces = reply(stream=False)
    assert max(map(len, pieces)) < sum(map(len, pieces)) / 10
    for choice, sent in zip(json.loads(b"".join(pieces))["choices"], reply(stream=True)[0], strict=True):
        streamed = [json.loads(event[6:])["choices"][0]["logprobs"] for event in sent.split(b"\n\n")[-301:-1]]
        assert choice["logprobs"] == {name: [each[name][0] for each in streamed] for name in streamed[0]}


def test_an_engine_may_end_a_choice_by_a_limit_of_its_own(model):
    request = parse_request(b'{"prompt": "a", "stop": "the end"}', model, chat=False)
    generation = Generation(7, "tiny", request, model.pieces)
    generation.unfinished()[0].take(Delta(0, ids(model, " the"), end=End.LENGTH))
    (choice,) = json.loads(b"".join(generation.ending()))["choices"]
    assert (choice["text"], choice["finish_reason"]) == (" the", "length")
