"""The stand-ins' answers on the routes that generate no text: embeddings, scores, classes and ranks."""

import zlib

from tests.support.standins.model import as_batch, tokenize

_RERANK = ("/rerank", "/v1/rerank", "/v2/rerank")
VLLM_ROUTES = ("/v1/embeddings", "/score", "/v1/score", "/classify", "/pooling", *_RERANK)


def score(*texts):
    """A number between 0 and 1 that depends on all the texts."""
    return zlib.crc32("\n".join(texts).encode()) / 2**32


def relevance(query, text):
    """The share of the query's words that the text has."""
    words = query.split()
    return sum(word in text.split() for word in words) / max(len(words), 1)


def usage_of(texts):
    count = sum(len(tokenize(text)) for text in texts)
    return {"prompt_tokens": count, "total_tokens": count}


def pooled(path, body, model):
    """In vLLM's shapes."""
    if path in _RERANK:
        texts = body["documents"]
        results = [
            {"index": index, "document": {"text": text}, "relevance_score": relevance(body["query"], text)}
            for index, text in enumerate(texts)
        ]
        results.sort(key=lambda result: -result["relevance_score"])
        return {"id": "score-1", "model": model, "usage": usage_of(texts), "results": results}
    if path.endswith("/score"):
        texts = as_batch(body["documents"])
        items = [{"object": "score", "score": score(body["queries"], text)} for text in texts]
    else:
        texts = as_batch(body["input"])
        items = [_item(path, score(text)) for text in texts]
    data = [{"index": index, **item} for index, item in enumerate(items)]
    return {"id": "pool-1", "object": "list", "created": 1, "model": model, "data": data, "usage": usage_of(texts)}


def _item(path, value):
    if path == "/classify":
        return {"label": "LABEL_0", "probs": [value], "num_classes": 1}
    if path == "/pooling":
        return {"object": "pooling", "data": [value]}
    return {"object": "embedding", "embedding": [value]}
