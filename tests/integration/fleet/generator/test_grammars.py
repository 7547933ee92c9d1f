"""Grammars in a real generator process."""

import json
import signal

import msgspec
import psutil
import pytest
from tokenizers import Tokenizer

from fleet.generator.engines.sim import continuation
from ipc.generation.messages import GENERATE_CONSTRAINED, Constraints, End, Grammar, GrammarPart
from tests.support.fleet import wait_until
from tests.support.generator_process import Rig
from tests.support.releases import RELEASES, Release
from tests.support.tiny_model import EOS_TOKEN_ID, write_tiny_model

NAME = "generator-0"
# llguidance takes minutes to convert this chain of rules from GBNF, and overflows its stack on the same in Lark.
CHAIN = "root ::= r0\n" + "".join(f'r{n} ::= "a" r{n + 1}\n' for n in range(20_000)) + 'r20000 ::= "b"'
SLOW = GrammarPart("grammar", CHAIN)
DEEP = GrammarPart("grammar", CHAIN.replace(" ::=", ":").replace("root", "start"))
# It compiles, but after the first letter it needs more parser items than one step may take.
AMBIGUOUS = GrammarPart(
    "grammar",
    'start: "x" ('
    + " | ".join(f"r{n}" for n in range(3000))
    + ")\n"
    + "".join(f'r{n}: "a" r{n}?\n' for n in range(3000)),
)


@pytest.fixture(scope="module")
def rig(tmp_path_factory, model):
    with Rig(tmp_path_factory.mktemp("run"), model) as rig:
        rig.start(NAME)
        yield rig


def submit(rig, part, name=NAME, **fields):
    payload = msgspec.msgpack.encode(Constraints(grammar=Grammar("guided", "start: @part0", (part,))))
    stops = {"stop_token_ids": [EOS_TOKEN_ID]}
    return rig.submit(name, [5], 50, stops, task=GENERATE_CONSTRAINED, payload=payload, **fields)


def digits(rig, count, name=NAME):
    return submit(rig, GrammarPart("regex", f"[0-9]{{{count}}}"), name)


def has_digits(rig, reply, count):
    return (rig.finish(reply).end, len(reply.tokens)) == (End.STOP, count + 1)


def checkers(rig):
    children = psutil.Process(rig.processes[NAME].popen.pid).children()
    return [child for child in children if child.status() != psutil.STATUS_ZOMBIE]


def test_grammars_that_would_stall_or_crash_llguidance_are_rejected_while_other_requests_go_on(rig, model):
    slow = submit(rig, SLOW)
    assert rig.generate(NAME, [7], 20).tokens == continuation(model, [7], 20)
    assert has_digits(rig, digits(rig, 3), 3) and slow.end is None
    deep = submit(rig, DEEP)
    rig.finish(slow, deep)
    assert (slow.end, slow.error) == (End.REJECTED, "Invalid `guided`: it is too large: compiling it takes over 2 s.")
    assert (deep.end, "chain of rules" in deep.error) == (End.REJECTED, True)
    assert has_digits(rig, digits(rig, 4), 4)


def test_a_grammar_that_fails_later_ends_only_its_own_request_however_often(rig):
    for _ in range(10):
        reply = rig.finish(submit(rig, AMBIGUOUS))
        assert (reply.end, len(reply.tokens)) == (End.REJECTED, 1) and "cannot go on" in reply.error
    assert has_digits(rig, digits(rig, 4), 4)


def test_one_requests_failure_in_a_grammar_spares_the_next_with_the_same(rig, model):
    def starting(text):
        part = GrammarPart("regex", "yes|no " + "a?b?" * 2000 + "c")
        return rig.finish(submit(rig, part, output=Tokenizer.from_file(f"{model}/tokenizer.json").encode(text).ids)).end

    assert [starting(text) for text in ("y", "no a", "y")] == [End.STOP, End.REJECTED, End.STOP]


def test_the_grammar_of_a_cancelled_request_is_not_checked(rig):
    slow = [submit(rig, GrammarPart("grammar", f"{CHAIN}\n# {number}")) for number in range(40)]
    for reply in slow:
        rig.cancel(reply)
    assert has_digits(rig, digits(rig, 9), 9)  # Forty checks would outlast the wait for this.


def test_a_known_grammar_needs_no_check_and_a_cancel_does_not_wait_for_one(rig):
    assert has_digits(rig, digits(rig, 5), 5)
    stopped = checkers(rig)
    for checker in stopped:
        checker.send_signal(signal.SIGSTOP)
    try:
        waiting, cancelled = digits(rig, 6), digits(rig, 6)
        assert has_digits(rig, digits(rig, 5), 5)
        rig.cancel(cancelled)
        assert (rig.finish(cancelled).end, waiting.end) == (End.CANCELLED, None)
    finally:
        for checker in stopped:
            checker.send_signal(signal.SIGCONT)
    assert has_digits(rig, waiting, 6)


def test_a_killed_checker_is_replaced_and_none_outlives_its_generator(rig):
    assert has_digits(rig, digits(rig, 7), 7)
    for checker in checkers(rig):
        checker.kill()
    wait_until(lambda: not checkers(rig), "the checkers to die")
    assert has_digits(rig, digits(rig, 8), 8)
    (checker,) = checkers(rig)
    rig.processes[NAME].popen.kill()
    wait_until(lambda: not checker.is_running() or checker.status() == psutil.STATUS_ZOMBIE, "the checker to exit")


def test_a_generator_that_cannot_follow_a_grammar_refuses_it(tmp_path):
    model = write_tiny_model(tmp_path / "model")
    tokenizer = json.loads((model / "tokenizer.json").read_text())
    (model / "tokenizer.json").write_text(json.dumps({**tokenizer, "decoder": {"type": "Fuse"}}))
    (tmp_path / "release").mkdir()
    with Rig(tmp_path / "run", model) as rig:
        rig.launch("unusable-tokenizer")
        rig.launch("old-release", env={**Release(RELEASES[0], tmp_path / "release").env, "PYTHONSAFEPATH": "1"})
        for name, cause in (("unusable-tokenizer", "tokenizer cannot be used"), ("old-release", "cannot run the task")):
            rig.wait_ready(name)
            reply = rig.finish(digits(rig, 3, name))
            assert (reply.end, reply.tokens) == (End.REJECTED, []) and cause in reply.error
            assert len(rig.generate(name, [7], 3).tokens) == 3
