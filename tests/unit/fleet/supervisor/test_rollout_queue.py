"""The order in which changes are tried and undone, with a pretend planner."""

import asyncio

from msgspec.structs import replace

from fleet.schema.tree import SettingsError
from fleet.settings.sources import Sources
from fleet.supervisor.planner.messages import BoundAddresses
from fleet.supervisor.rollout_queue import RolloutQueue
from tests.support.fake_processes import plan


class Rig:
    """A queue whose planner acts on the config file's text: it never ends "download", and refuses "broken"."""

    def __init__(self, path):
        self.path = path
        self.applied = []
        self.replies = {}
        self.downloading = asyncio.Event()
        self._plan_applied = asyncio.Event()
        bound = BoundAddresses(port=1, coordinator_port=2, run_dir="", state_dir="")
        sources = Sources(config=str(path), text="first")
        self.queue = RolloutQueue(sources, bound, self._plan, self._apply, supersede_after=0)
        self._task = asyncio.create_task(self.queue.run())

    async def _plan(self, request):
        if request.sources.text == "download":
            self.downloading.set()
            await asyncio.Event().wait()
        if request.sources.text == "broken":
            raise SettingsError("broken")
        return replace(plan(), url=request.sources.text)

    def _apply(self, made, rollback_on_failure):
        self.applied.append(made.url)
        self._plan_applied.set()

    def reload(self, text):
        self.path.write_text(text)
        self.queue.reload(lambda error: self.replies.update({text: error}))

    async def until_applied(self, text):
        while self.applied[-1:] != [text]:
            self._plan_applied.clear()
            await self._plan_applied.wait()


def play(tmp_path, script):
    async def run():
        async with asyncio.timeout(30):
            rig = Rig(tmp_path / "fleet.yaml")
            await rig.until_applied("first")
            rig.queue.succeeded()
            await script(rig)
            rig.queue.succeeded()
            return rig

    return asyncio.run(run())


def test_a_burst_carries_out_only_its_last_valid_reload(tmp_path):
    async def script(rig):
        for text in ("a", "b", "broken"):
            rig.reload(text)
        await rig.until_applied("b")

    rig = play(tmp_path, script)
    assert rig.applied == ["first", "b"]
    assert rig.replies == {"a": None, "b": None, "broken": "broken"}


def test_a_failure_goes_back_to_the_change_before_even_if_that_is_unfinished(tmp_path):
    async def script(rig):
        for text in ("a", "b"):
            rig.reload(text)
            await rig.until_applied(text)
        assert rig.queue.failed("cannot boot")

    rig = play(tmp_path, script)
    assert rig.applied == ["first", "a", "b", "a"]
    assert rig.replies == {"a": None, "b": "cannot boot"}


def test_a_long_download_gives_way_to_a_later_reload(tmp_path):
    async def script(rig):
        rig.reload("download")
        await rig.downloading.wait()
        rig.reload("a")
        await rig.until_applied("a")

    assert play(tmp_path, script).replies == {"download": None, "a": None}
