"""Compares a stand-in's replies with a real engine's, apart from the words and numbers that come from the model."""

from tests.support.real_requests import documents_of

# Fields whose values belong to the protocol rather than to the model.
_EXACT = {"object", "type", "role", "index", "code", "owned_by", "parent", "status", "reason", "engine_ranks"}
_EXACT |= {"finish_reason", "stop_reason", "completion_tokens", "output_tokens", "model", "do_remote_prefill"}
# Fields that Fleet acts on, which a stand-in may not leave out.
_REQUIRED = {"id", "choices", "delta", "content", "text", "role", "finish_reason", "usage", "error", "parent"}
# Maps whose keys are tokens, an error's field, and what a stand-in adds to check that tickets are relayed whole.
_OPAQUE = {"top_logprobs", "param", "key_of_a_later_release"}


def assert_alike(stand_in, real):
    """The same status, media type and events, and no field that the engine lacks or gives another type."""
    assert stand_in.status_code == real.status_code, (stand_in.text, real.text)
    assert _media_type(stand_in) == _media_type(real)
    assert _framing(stand_in) == _framing(real), (stand_in.text, real.text)
    for ours, theirs in zip(documents_of(stand_in), documents_of(real), strict=True):
        assert not list(_differences(ours, theirs, "")), (ours, theirs)


def _media_type(reply):
    return reply.headers["content-type"].partition(";")[0]


def _framing(reply):
    """A stream's lines, without their JSON."""
    return [line.partition("{")[0] for line in reply.text.splitlines() if line.startswith(("event:", "data:"))]


def _differences(ours, theirs, field):
    if field in _OPAQUE:
        return
    if type(ours) is not type(theirs):
        yield f"{field}: {ours!r} for {theirs!r}"
    elif isinstance(ours, dict):
        for name in ours.keys() - theirs.keys() - _OPAQUE:
            yield f"{field}.{name}: the engine has no such field"
        for name in (theirs.keys() - ours.keys()) & _REQUIRED:
            if theirs[name] is not None:
                yield f"{field}.{name}: missing"
        for name in ours.keys() & theirs.keys():
            yield from _differences(ours[name], theirs[name], name)
    elif isinstance(ours, list) and field not in _EXACT:
        is_vector = theirs and all(isinstance(item, float) for item in theirs)  # Its length comes from the model.
        if field in ("choices", "data", "results") and not is_vector and len(ours) != len(theirs):
            yield f"{field}: {len(ours)} items for {len(theirs)}"
        for our_item, their_item in zip(ours, theirs, strict=False):
            yield from _differences(our_item, their_item, f"{field}[]")
    elif field in _EXACT and ours != theirs:
        yield f"{field}: {ours!r} for {theirs!r}"
