"""The order in which changes are tried and undone, with a pretend planner."""

import asyncio

from msgspec.structs import replace

from fleet.schema.tree import SettingsError
from fleet.settings.sources import Sources
from fleet.supervisor import rollout_queue
from fleet.supervisor.planner.messages import BoundAddresses
from tests.support.fake_processes import plan


class Scene:
    def __init__(self, path):
        self.path, self.applied, self.replies = path, [], {}
        bound = BoundAddresses(port=1, coordinator_port=2, run_dir="", state_dir="")
        self.changes = rollout_queue.RolloutQueue(Sources(config=str(path), text="first"), bound, self.plan, self.apply)
        self.task = asyncio.create_task(self.changes.run())

    async def plan(self, order):
        if order.sources.text == "download":
            await asyncio.Event().wait()
        if order.sources.text == "broken":
            raise SettingsError("broken")
        return replace(plan(), url=order.sources.text)

    def apply(self, made, rollback_on_failure):
        self.applied.append(made.url)

    def reload(self, text):
        self.path.write_text(text)
        self.changes.reload(lambda error: self.replies.update({text: error}))

    async def until_applied(self, text):
        async with asyncio.timeout(30):
            while self.applied[-1:] != [text]:  # noqa: ASYNC110
                await asyncio.sleep(0.001)
        await asyncio.sleep(0.001)


def play(tmp_path, script):
    async def run():
        scene = Scene(tmp_path / "fleet.yaml")
        await scene.until_applied("first")
        scene.changes.succeeded()
        await script(scene)
        scene.changes.succeeded()
        return scene

    return asyncio.run(run())


def test_a_burst_carries_out_only_its_last_valid_reload(tmp_path):
    async def script(scene):
        for text in ("a", "b", "broken"):
            scene.reload(text)
        await scene.until_applied("b")

    scene = play(tmp_path, script)
    assert (scene.applied, scene.replies) == (["first", "b"], {"a": None, "b": None, "broken": "broken"})


def test_a_failure_goes_back_to_the_change_before_even_if_that_is_unfinished(tmp_path):
    async def script(scene):
        for text in ("a", "b"):
            scene.reload(text)
            await scene.until_applied(text)
        assert scene.changes.failed("cannot boot")

    scene = play(tmp_path, script)
    assert (scene.applied, scene.replies) == (["first", "a", "b", "a"], {"a": None, "b": "cannot boot"})


def test_a_long_download_gives_way_to_a_later_reload(tmp_path, monkeypatch):
    monkeypatch.setattr(rollout_queue, "_SUPERSEDE_SECONDS", 0.001)

    async def script(scene):
        scene.reload("download")
        await asyncio.sleep(0.01)
        scene.reload("a")
        await scene.until_applied("a")

    assert play(tmp_path, script).replies == {"download": None, "a": None}
