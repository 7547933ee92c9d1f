"""What a video job does about each kind of reply, on a real store."""

import contextlib

import msgspec
import pytest

from frontends.api import video_events
from frontends.api.errors import ApiError
from frontends.api.video_events import Accepted, Completed, Content, Progress
from frontends.http.sse import event_of
from frontends.jobs import video_run
from frontends.jobs.video_run import MAX_STARTS, MAX_SUBMISSIONS, Video, VideoRun
from frontends.memory.budget import unlimited_claim
from frontends.proxy.inprocess import InProcessReply
from frontends.store.store import Record, open_store
from ipc.settings.store import StoreSettings

pytestmark = pytest.mark.anyio

QUEUED = [Accepted("tiny", "a", 1, "auto", "auto"), Progress(False, 0)]
STARTED = [*QUEUED, Progress(True, 50)]
WHOLE = [*STARTED, Content(b"who"), Content(b"le"), Completed("8x8", "1")]
LOST = {"error": {"message": "Worker generator-0 failed.", "type": "server_error"}}


@pytest.fixture
def anyio_backend():
    return "asyncio"


@pytest.fixture
async def run_job(tmp_path, monkeypatch):
    """Runs a job that gets these replies, each a list of events or an error. Gives the stored job and its file."""
    monkeypatch.setattr(video_run, "_FIRST_PAUSE_SECONDS", 0)
    store = open_store(StoreSettings(max_bytes=10_000), str(tmp_path))

    async def run(*answers):
        left = list(answers)

        def send_again():
            answer, reply = left.pop(0), InProcessReply()
            if isinstance(answer, ApiError):
                reply.reply(*answer.reply())
            else:
                events = b"".join(event_of(msgspec.json.encode(event)) for event in answer)
                reply.reply(200, b"content-type: %b\r\n" % video_events.CONTENT_TYPE, events)
            return contextlib.nullcontext(reply)

        video = Video(id="v", model="tiny", created_at=0, prompt="a", seed=1, size="auto", seconds="auto")
        job = await store.add(Record("video", "", "v", msgspec.json.encode(video)), running=True)
        await VideoRun(store, job, None, send_again, unlimited_claim()).execute()
        assert not left
        file = await store.open_file(job)
        return (await store.get("video", "", "v")).read_body(), file and b"".join([part async for part in file[1]])

    yield run
    await store.close()


async def test_a_job_outwaits_a_generator_that_takes_long_to_come_back(run_job):
    away = [ApiError(503, "No worker."), ApiError(429, "Busy.")] * 5
    video, file = await run_job([*STARTED, Content(b"half"), LOST], *away, [*QUEUED * 5, *WHOLE])
    assert (video["status"], video["size"], file) == ("completed", "8x8", b"whole")


async def test_it_does_not_wait_for_ever(run_job, monkeypatch):
    monkeypatch.setattr(video_run, "GENERATOR_WAIT_SECONDS", 0)
    video, file = await run_job(ApiError(503, "No worker."))
    assert (video["status"], video["error"]["message"], file) == ("failed", "No worker.", None)


@pytest.mark.parametrize(
    "answers", [[[*STARTED * MAX_STARTS, *WHOLE]], [[*STARTED, LOST]] * MAX_STARTS, [[*QUEUED, LOST]] * MAX_SUBMISSIONS]
)
async def test_a_job_that_keeps_losing_its_generator_is_given_up(run_job, answers):
    video, file = await run_job(*answers)
    assert (video["status"], file) == ("failed", None)


@pytest.mark.parametrize(
    ("answer", "cause"),
    [
        (ApiError(404, "The model does not exist."), "does not exist"),
        ([*STARTED, Content(bytes(20_000)), Completed("8x8", "1")], "in a store that holds 10000"),
    ],
)
async def test_a_lasting_fault_fails_the_job_with_its_cause(run_job, answer, cause):
    video, file = await run_job(answer)
    assert (video["status"], video["completed_at"], file) == ("failed", None, None)
    assert cause in video["error"]["message"]
