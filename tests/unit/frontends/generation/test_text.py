"""Model files, chat templates, detokenizing and stop strings."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from tokenizers import Tokenizer, decoders, models, normalizers, pre_tokenizers

from frontends.generation.text.detokenizer import Detokenizer, Pieces
from frontends.generation.text.model import ModelFilesError, TextModel
from frontends.generation.text.stops import StopFilter
from frontends.generation.text.template import ChatTemplate, TemplateError, TemplateRefusal
from ipc.settings.generation import LocalModel
from tests.support.tiny_model import write_tiny_model

quick = settings(max_examples=60, deadline=None, derandomize=True, database=None)
texts = st.text(st.sampled_from("ab the\né語🙂"), max_size=30)
HELLO = [{"role": "user", "content": "Hello"}]


def sentencepiece(decoder):
    """As Llama 2's and Mistral's: `▁` for a space, and byte tokens for what is not in the vocabulary."""
    spellings = ["<unk>", "</s>", *(f"<0x{byte:02X}>" for byte in range(256)), *"▁abtheé", "▁t", "▁th", "▁the"]
    merges = [("▁", "t"), ("▁t", "h"), ("▁th", "e")]
    tokenizer = Tokenizer(models.BPE({s: n for n, s in enumerate(spellings)}, merges, byte_fallback=True))
    tokenizer.add_special_tokens(["</s>"])
    tokenizer.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    steps = [decoders.Replace("▁", " "), decoders.ByteFallback(), decoders.Fuse(), decoders.Strip(" ", 1, 0)]
    tokenizer.decoder = decoders.Sequence(
        steps if decoder == "strip" else [decoders.ByteFallback(), decoders.Metaspace()]
    )
    return tokenizer


@pytest.fixture(scope="module", params=["byte-level", "strip", "metaspace"])
def tokenizer(request, model_dir):
    if request.param == "byte-level":
        return Tokenizer.from_file(str(model_dir / "tokenizer.json"))
    return sentencepiece(request.param)


@quick
@given(text=texts)
def test_token_by_token_gives_the_text_back_in_whole_characters(tokenizer, text):
    assert Detokenizer(Pieces(tokenizer), starts_text=True).add_all(tokenizer.encode(text).ids) == text


def test_a_continuation_keeps_the_space_before_its_first_word():
    tokenizer = sentencepiece("strip")
    assert Detokenizer(Pieces(tokenizer)).add(tokenizer.token_to_id("▁the")) == " the"


def test_a_vocabulary_with_no_decoder_is_joined_by_spaces():
    tokenizer = Tokenizer(models.WordLevel({"a": 0, "b": 1}, unk_token="a"))
    tokenizer.pre_tokenizer = pre_tokenizers.Whitespace()
    assert Detokenizer(Pieces(tokenizer)).add_all([1, 0]) == " b a"


def test_bytes_that_form_no_character_are_never_held_back_for_long(model):
    detokenizer, (lead, *_) = Detokenizer(model.pieces), model.encode("🙂", add_special_tokens=False)
    assert [detokenizer.add(lead) for _ in range(4)] == ["", "\ufffd", "\ufffd", "\ufffd"]


def test_special_and_unknown_tokens(model):
    assert Detokenizer(model.pieces).add_all([1, 10**6]) == ""
    assert Detokenizer(model.pieces, skip_special=False).add_all([1, 10**6]) == "<|im_start|>"


@settings(quick, max_examples=300)
@given(
    st.lists(st.text("ab", max_size=3), max_size=10),
    st.lists(st.text("ab", min_size=1, max_size=5), min_size=1, max_size=3),
)
def test_stop_strings_agree_with_a_search_of_the_whole_text(pieces, stops):
    stop_filter, seen, sent = StopFilter(stops), "", ""
    for piece in pieces:
        seen += piece
        sent += stop_filter.add(piece)
        if found := [seen.index(stop) for stop in stops if stop in seen]:
            assert stop_filter.stopped and sent == seen[: min(found)]
            return
        could_start = [n for n in range(len(seen) + 1) if any(stop.startswith(seen[n:]) for stop in stops)]
        assert not stop_filter.stopped and (sent, stop_filter.held) == (seen[: could_start[0]], seen[could_start[0] :])


@pytest.mark.parametrize(
    ("source", "expected"),
    [
        ("{{ bos_token }}{{ messages[0].content }}", "<s>Hello"),
        ("  {% if add_generation_prompt %}\nyes\n  {% endif %}\n", "yes\n"),
        ("{{ {'b': '<é>', 'a': 1} | tojson }}", '{"b": "<é>", "a": 1}'),
        ("{% for n in range(9) %}{% if n == 2 %}{% break %}{% endif %}{{ n }}{% endfor %}", "01"),
        ("{% generation %}x{% endgeneration %}{{ tools is none }}{{ strftime_now('%%') }}", "xTrue%"),
    ],
)
def test_templates_have_the_helpers_of_transformers(source, expected):
    assert ChatTemplate(source, {"bos_token": "<s>"}).render(HELLO, {}) == expected


@pytest.mark.parametrize(
    "source",
    [
        "{{ ''.__class__.__mro__ }}",
        "{{ raise_exception.__globals__.keys() }}",
        "{{ messages.append(1) }}",
        "{% include 'x' %}",
    ],
)
def test_templates_cannot_leave_the_sandbox(source):
    with pytest.raises(TemplateError):
        ChatTemplate(source, {}).render(HELLO, {})


def test_a_message_is_data_and_never_template_code():
    content = "{{ 7 * 7 }}{% raw %}"
    assert ChatTemplate("{{ messages[0].content }}", {}).render([{"role": "user", "content": content}], {}) == content


@pytest.mark.parametrize(("content", "expected"), [("m.content", "<a><So "), ("m.content | trim", "<a><So")])
def test_continuing_the_final_message(content, expected):
    template = ChatTemplate("{% for m in messages %}<{{ " + content + " }}>{% endfor %}", {})
    messages = [{"role": "user", "content": "a"}, {"role": "assistant", "content": "So "}]
    assert template.render(messages, {}, continue_final_message=True) == expected
    with pytest.raises(TemplateRefusal):
        ChatTemplate("nothing", {}).render(messages, {}, continue_final_message=True)


def load(folder, **files):
    write_tiny_model(folder)
    for name, content in files.items():
        path = folder / ".".join(name.rsplit("_", 1))
        path.write_text(content if isinstance(content, str) else json.dumps(content))
    return TextModel(LocalModel(name="tiny", directory=str(folder)))


@pytest.mark.parametrize(
    ("files", "cause"),
    [
        ({"tokenizer_json": "{}"}, "tokenizer.json"),
        ({"config_json": "{"}, "config.json is not JSON"),
        ({"tokenizer_config_json": []}, "must hold a JSON object"),
        ({"chat_template_jinja": "a\n{% if %}"}, "chat template .* line 2"),
        ({"chat_template_jinja": "{{ nowhere() }}"}, "'nowhere' is undefined"),
    ],
)
def test_unusable_files_are_named(tmp_path, files, cause):
    with pytest.raises(ModelFilesError, match=cause):
        load(tmp_path, **files)


def test_a_models_facts_are_gathered_from_all_its_files(tmp_path):
    templates = [{"name": "tool_use", "template": "no"}, {"name": "default", "template": "{{ eos_token }}"}]
    model = load(
        tmp_path,
        config_json={"text_config": {"max_position_embeddings": 77, "eos_token_id": 5}},
        generation_config_json={"eos_token_id": [6, 7]},
        tokenizer_config_json={"chat_template": templates, "eos_token": {"content": "<|endoftext|>"}},
    )
    assert (model.max_context, model.end_tokens, model.template.render(HELLO, {})) == (
        77,
        {0, 5, 6, 7},
        "<|endoftext|>",
    )


def test_truncation_saved_with_a_tokenizer_is_ignored(tmp_path, model_dir):
    tokenizer = Tokenizer.from_file(str(model_dir / "tokenizer.json"))
    tokenizer.enable_truncation(2)
    assert len(load(tmp_path, tokenizer_json=tokenizer.to_str()).encode("12345", add_special_tokens=True)) == 5


def test_an_absurd_text_is_refused_after_reading_only_its_start(model, monkeypatch):
    read, encode = [], model.encode
    monkeypatch.setattr(model, "encode", lambda text, **how: read.append(len(text)) or encode(text, **how))
    assert model.most_tokens("x" * 10**7, 1000) is None
    assert sum(read) < 10**5
    assert 10**4 <= model.most_tokens(" through" * 10**4, 10**4) < 1.1 * 10**4
