"""Embeddings and rerank scores against sentence-transformers' own, on real models and on tiny ones of each family."""

from pathlib import Path

import numpy as np
import pytest
import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import Dense, Normalize, Pooling, Transformer

from tests.support.encoder_rig import EncoderRig
from tests.support.fleet import Fleet
from tests.support.tiny_encoder import MAX_TOKENS, write_tiny_tokenizer
from tests.support.tiny_model import WORDS

pytestmark = pytest.mark.real

EMBEDDER = "sentence-transformers/all-MiniLM-L6-v2"
RERANKER = "cross-encoder/ms-marco-MiniLM-L6-v2"
QUERY = "How many people live in Berlin?"
TEXTS = [
    "Berlin had a population of 3,520,031 registered inhabitants in an area of 891.82 square kilometers.",
    "Hi",
    "  Über naïve café: 東京 🙂 [SEP] ",
    "",
    "New York City is famous for the Metropolitan Museum of Art. " * 15,
]
TOO_LONG = (Path(__file__).parents[3] / "LICENSE").read_text()
TINY_TEXTS = [" ".join(WORDS[:count]) for count in (1, 9, 30)] + [" ".join(WORDS * 3), "Unknown, words"]
FAMILIES = ["bert", "roberta", "xlm-roberta", "camembert", "distilbert", "mpnet"]


def test_a_fleet_gives_the_real_model_s_embeddings(tmp_path):
    expected = SentenceTransformer(EMBEDDER, device="cpu").encode([*TEXTS, TOO_LONG])
    with Fleet(tmp_path, "--model", EMBEDDER) as fleet:
        reply = fleet.openai().embeddings.create(
            model=EMBEDDER, input=[*TEXTS, TOO_LONG], extra_body={"truncate": True}
        )
        refusal = fleet.http.post("/v1/embeddings", json={"input": TOO_LONG})
        libraries = Path(f"/proc/{fleet.pids('generator')[0]}/maps").read_text()
    np.testing.assert_allclose([each.embedding for each in reply.data], expected, atol=1e-5)
    assert refusal.status_code == 400 and "the model takes 256" in refusal.text
    assert "onnxruntime" in libraries and "torch" not in libraries


def test_a_fleet_gives_the_real_model_s_scores(tmp_path):
    documents = [*TEXTS[:3], TEXTS[4], TOO_LONG]
    expected = CrossEncoder(RERANKER, device="cpu").rank(QUERY, documents)
    with Fleet(tmp_path, "--model", RERANKER) as fleet:
        body = {"query": QUERY, "documents": documents, "truncate": True}
        results = fleet.http.post("/v1/rerank", json=body).json()["results"]
    assert [each["index"] for each in results] == [each["corpus_id"] for each in expected]
    scores = [each["relevance_score"] for each in results]
    np.testing.assert_allclose(scores, [each["score"] for each in expected], atol=1e-4)


def write_model(folder, family, kind=transformers.AutoModel, **more):
    folder.mkdir()
    sizes = {"hidden_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4, "intermediate_size": 48}
    config = transformers.AutoConfig.for_model(
        family,
        vocab_size=write_tiny_tokenizer(folder),
        max_position_embeddings=MAX_TOKENS + 2,
        pad_token_id=1,
        num_labels=1,
        **sizes | more,
    )
    torch.manual_seed(0)
    model = kind.from_config(config)
    with torch.no_grad():  # Large enough for a wrong position, mask or bias to show.
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter) * 0.2)
    model.save_pretrained(folder)
    return str(folder)


@pytest.mark.parametrize(
    ("family", "engine"),
    [*((family, "onnx") for family in FAMILIES), ("bert", "transformers"), ("qwen3", "transformers")],
)
def test_each_family_embeds_and_scores_as_sentence_transformers_does(tmp_path, family, engine):
    more = {"num_key_value_heads": 2} if family == "qwen3" else {}
    encoder = Transformer(write_model(tmp_path / "encoder", family, **more))
    pooling = Pooling(32, "lasttoken" if family == "qwen3" else "mean")
    embedder = SentenceTransformer(modules=[encoder, pooling], device="cpu")
    embedder.save(str(tmp_path / "embedder"), create_model_card=False)
    embeddings = EncoderRig(tmp_path / "embedder", engine).embed(TINY_TEXTS, truncate=True)
    np.testing.assert_allclose(embeddings, embedder.encode(TINY_TEXTS), atol=1e-4)

    folder = write_model(tmp_path / "reranker", family, transformers.AutoModelForSequenceClassification, **more)
    reranker, rig = CrossEncoder(folder, device="cpu"), EncoderRig(folder, engine)
    for query in TINY_TEXTS[1:4]:
        expected = reranker.predict([(query, text) for text in TINY_TEXTS])
        np.testing.assert_allclose(rig.scores(query, TINY_TEXTS, truncate=True), expected, atol=1e-4)


@pytest.mark.parametrize("mode", [*Pooling.POOLING_MODES, ("max", "cls")])
def test_pooling_dense_layers_normalising_and_prompts_follow_the_files(tmp_path, mode):
    pooling = Pooling(32, mode)
    modules = [Transformer(write_model(tmp_path / "encoder", "bert"), max_seq_length=20), pooling]
    modules += [Dense(pooling.get_embedding_dimension(), 24), Normalize()]
    prompts = {"query": "the fox ", "document": "old "}
    embedder = SentenceTransformer(modules=modules, prompts=prompts, default_prompt_name="document", device="cpu")
    embedder.save(str(tmp_path / "embedder"), create_model_card=False)
    rig = EncoderRig(tmp_path / "embedder")
    np.testing.assert_allclose(rig.embed(TINY_TEXTS, truncate=True), embedder.encode(TINY_TEXTS), atol=1e-4)
    expected = embedder.encode(TINY_TEXTS, prompt_name="query", truncate_dim=8, normalize_embeddings=True)
    embeddings = rig.embed(TINY_TEXTS, truncate=True, prompt_name="query", dimensions=8)
    np.testing.assert_allclose(embeddings, expected, atol=1e-4)


def test_a_saved_cross_encoder_keeps_its_activation(tmp_path):
    folder = write_model(tmp_path / "model", "bert", transformers.AutoModelForSequenceClassification)
    reranker = CrossEncoder(folder, activation_fn=torch.nn.Tanh(), device="cpu")
    reranker.save(str(tmp_path / "saved"), create_model_card=False)
    expected = reranker.predict([("the fox", text) for text in TINY_TEXTS[:3]])
    np.testing.assert_allclose(EncoderRig(tmp_path / "saved").scores("the fox", TINY_TEXTS[:3]), expected, atol=1e-4)
