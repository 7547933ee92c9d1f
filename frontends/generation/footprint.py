"""What the work for generators takes of a frontend's memory budget. Each figure is rounded up from a measured one."""

from frontends.generation.request import GenerationRequest
from frontends.generation.scores import BATCH_TOKENS
from ipc.generation.messages import WINDOW

# The `tokenizers` library keeps offsets for each byte of a text, and several strings for each token.
_TOKENIZING_BYTES_PER_BYTE = 100
_TOKENIZING_BYTES_PER_TOKEN = 250
LISTED_TOKEN_BYTES = 40  # an integer in a list
_SENT_TOKEN_BYTES = 10  # in a message, and in ZMQ's copy of it
_CHOICE_BYTES = 4096
_OUTPUT_TOKEN_BYTES = 8
_TEXT_BYTES = 72  # a token's text, as a string in a list
_EVENT_BYTES = 200
# One log-probability: in a message or in `Scores`, as objects, and as JSON.
_PACKED_SCORE_BYTES = 16
_SCORE_OBJECT_BYTES = 80
_SCORE_JSON_BYTES = 90


def tokenizing_bytes(text_bytes: int, tokens: int) -> int:
    """While the tokenizer runs."""
    return _TOKENIZING_BYTES_PER_BYTE * text_bytes + _TOKENIZING_BYTES_PER_TOKEN * tokens


def sending_bytes(request: GenerationRequest) -> int:
    """For the messages that submit its choices, and for the output that may be under way to a slow client.

    One plain stream's output fits in what every request is given.
    """
    scores = _scores_per_token(request)
    token_bytes = scores * _PACKED_SCORE_BYTES
    if request.stream and (scores or len(request.samplings) > 1):
        token_bytes += _EVENT_BYTES + scores * _SCORE_JSON_BYTES
    prompt_tokens = request.n * sum(len(prompt.tokens) for prompt in request.prompts)
    choice_bytes = _CHOICE_BYTES + 2 * len(request.constraints) + BATCH_TOKENS * scores * _SCORE_OBJECT_BYTES
    choices = (choice_bytes + min(sampling.max_tokens, WINDOW) * token_bytes for sampling in request.samplings)
    return _SENT_TOKEN_BYTES * prompt_tokens + sum(choices)


def output_token_bytes(request: GenerationRequest) -> int:
    """What is kept of each token until the reply ends."""
    if request.stream:
        return _OUTPUT_TOKEN_BYTES
    return _OUTPUT_TOKEN_BYTES + _TEXT_BYTES + _scores_per_token(request) * _PACKED_SCORE_BYTES


def _scores_per_token(request: GenerationRequest) -> int:
    alternatives = request.samplings[0].logprobs
    return 0 if alternatives is None else 1 + alternatives
