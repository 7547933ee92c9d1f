"""Damages valid input, for the tests in `tests/unit/fuzz`.

Hypothesis gives each example a seeded `random.Random`, since its own choices favour a document's first values.
The examples are the same in every run. `FUZZ_EXAMPLES=20000` tries more of them.
"""

import json
import os
import sys

import msgspec
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st
from msgspec import Raw

_SETTINGS = settings(
    derandomize=True,
    max_examples=int(os.environ.get("FUZZ_EXAMPLES", "100")),
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
_SCALARS = (None, True, False, 0, -1, 1, 2**31, 2**63, -(2**63), 2**64 - 1, 0.5, 1e308, "", "x", "é\0\r\n🙂")
_HOLDERS = ([], {}, [None], [[]], [{}], [1], ["x"], {"type": []}, {"type": "x"}, {"": None})
_JSON_ONLY = (
    *(b"NaN", b"-Infinity", b"1e999", b"9" * 30, b"9" * 5000),
    *(rb'"\ud83d"', rb'"a\udc00\ud83d"', rb'{"\ud83d":1}', b'"\xff"', b'"\xed\xa0\xbd"', b'{"\xff":1}'),
    *(rb'"{\"a\":\"\\ud83d\"}"', rb'"{\"a\":NaN}"', rb'"{\"a\":1e999}"', b'"[DONE]"', b'"error"', b'"abort"'),
)
_MSGPACK_ONLY = (
    *(b"\xc1", b"\xa1\xff", b"\xc4\x01\x00", b"\xd4\x01\x00", b"\xd6\xff\0\0\0\0", b"\xca\x7f\xc0\0\0"),
    *(b"\x81\x90\x00", b"\x81\x80\x00", b"\x81\xa1\xff\x00", b"\xdc\xff\xff", b"\xdb\xff\xff\xff\xff"),
    b"\xc7\x0c\xff\0\0\0\0\x7f" + b"\xff" * 7,  # a timestamp that no `datetime` holds
)
_SYNTAX = (b"\r", b"\n", b"\r\n", b"\n\n", b"\0", b"\xff", b'"', b"\\", b"{", b"}", b"[", b",", b":", b" ", b"-", b"9")
UNREADABLE = object()


def fuzz(test):
    """Runs a test once for each example, with the argument `rng`."""
    return _SETTINGS(given(rng=st.randoms(use_true_random=True))(test))


def odd_value(rng):
    """One that any format can hold."""
    return rng.choice((*_SCALARS, *_HOLDERS))


def odd_json(rng):
    if rng.random() < 0.1:
        depth = _depth(rng)
        nested = b"[" * depth + b"]" * depth
        return Raw(rng.choice((nested, nested, rb'"{\"a\":%b}"' % nested)))  # Arguments are JSON in a string.
    return rng.choice((*_SCALARS, *_HOLDERS, *map(Raw, _JSON_ONLY)))


def odd_msgpack(rng):
    if rng.random() < 0.05:
        return Raw(b"\x91" * _depth(rng) + b"\x90")
    return rng.choice((*_SCALARS, *_HOLDERS, *map(Raw, _MSGPACK_ONLY)))


def mutated(rng, document, replacement=odd_json):
    """A copy of the document, with up to three values replaced, removed, or copied from elsewhere in it."""
    root = [_copy(document)]
    for _ in range(rng.choice((1, 1, 2, 3))):
        places = list(_places(root))
        holder, key = rng.choice(places)
        chance = rng.random()
        if chance < 0.15 and holder is not root:
            del holder[key]
        elif chance < 0.3:
            source, name = rng.choice(places)
            holder[key] = _copy(source[name])
        else:
            holder[key] = _copy(replacement(rng))
    return root[0]


def damaged(rng, data):
    """The bytes, cut short or with up to three runs of them replaced."""
    if rng.random() < 0.2:
        return data[: rng.randint(0, len(data))]
    for _ in range(rng.randint(1, 3)):
        start = rng.randint(0, len(data))
        source = rng.randint(0, len(data))
        insertion = rng.choice((b"", rng.choice(_SYNTAX), rng.randbytes(1), data[source : source + rng.randint(1, 40)]))
        data = data[:start] + insertion + data[start + rng.choice((0, 1, 1, 8)) :]
    return data


def bad_json(rng, document):
    if rng.random() < 0.1:
        return damaged(rng, msgspec.json.encode(document))
    return msgspec.json.encode(mutated(rng, document))


def bad_msgpack(rng, message):
    """`message` is anything that msgspec can encode."""
    data = msgspec.msgpack.encode(message)
    if rng.random() < 0.2:
        return damaged(rng, data)
    return msgspec.msgpack.encode(mutated(rng, msgspec.msgpack.decode(data), odd_msgpack))


def pieces(rng, data):
    """The bytes or the text, cut at up to eight places."""
    cuts = sorted(rng.sample(range(1, len(data)), min(rng.randint(0, 8), len(data) - 1))) if data else []
    return [data[start:end] for start, end in zip([0, *cuts], [*cuts, len(data)], strict=True)]


def read_json(data):
    """What an engine written in Python reads, or `UNREADABLE`. NaN is its own name, so that it equals itself."""
    try:
        return json.loads(data, parse_constant=lambda name: name if name == "NaN" else float(name))
    except (ValueError, RecursionError):
        return UNREADABLE


def _depth(rng):
    """Far past the interpreter's limit, or just below it, where a value can be read but perhaps not written."""
    frames = 0
    frame = sys._getframe()
    while frame := frame.f_back:
        frames += 1
    return rng.choice((20_000, sys.getrecursionlimit() - frames - rng.randint(0, 30)))


def _places(holder):
    for key in list(holder) if isinstance(holder, dict) else range(len(holder)):
        yield holder, key
        if isinstance(holder[key], dict | list):
            yield from _places(holder[key])


def _copy(value):
    if isinstance(value, dict):
        return {key: _copy(each) for key, each in value.items()}
    return [_copy(each) for each in value] if isinstance(value, list | tuple) else value
