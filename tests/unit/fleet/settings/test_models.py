"""Counts of replicas, sizes, aliases and fallbacks, as the settings give them."""

import pytest

from fleet.schema.tree import SettingsError
from fleet.settings.model_names import fallback_chains
from tests.support.launcher_layouts import DEVICE_VARIABLES, loaded

COMMAND = "name: a, command: [sh, '{port}'], models: [a]"
OTHER = "name: b, command: [sh, '{port}'], models: [b]"


@pytest.fixture(autouse=True)
def four_devices(monkeypatch):
    for variable in DEVICE_VARIABLES:
        monkeypatch.delenv(variable, raising=False)
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0,1,2,3")


def engines(*entries, more=""):
    return "engines:\n" + "".join(f"- {{{entry}}}\n" for entry in entries) + more


@pytest.mark.parametrize("kind", [COMMAND, "preset: vllm, model: m", "preset: embedded, model: m"])
@pytest.mark.parametrize(
    ("keys", "count"),
    [
        ("", (1, 1)),
        ("replicas: 2", (2, 2)),
        ("instances: 2", (2, 2)),
        ("min_replicas: 0, idle_timeout: 5", (0, 1)),
        ("min-replicas: 2", (2, 2)),
        ("max_replicas: 3", (1, 3)),
    ],
)
def test_every_kind_of_entry_takes_the_same_counts(kind, keys, count):
    (group,) = loaded(engines(f"{kind}, {keys}")).groups
    assert group.count == count


@pytest.mark.parametrize(
    ("text", "size"),
    [("8GiB", 2**33), ("8 gib", 2**33), ("8G", 2**33), ("8Gi", 2**33), ("8GB", 8 * 10**9), ("1.5GiB", 3 * 2**29)],
)
def test_a_size_is_read_by_its_unit(text, size):
    assert loaded(f"memory_budget: {text}").settings.memory_budget == size


@pytest.mark.parametrize(
    ("text", "message"),
    [
        *((f"memory_budget: {size}", "1: memory_budget must be a size with its unit") for size in ("8", "8,5GB", "0G")),
        (engines(f"{COMMAND}, replicas: 1, instances: 1"), "2: .*mean the same"),
        (engines(f"{COMMAND}, replicas: 1, min_replicas: 0"), "2: .*either a fixed count"),
        (engines(f"{COMMAND}, min_replicas: 3, max_replicas: 2"), "2: .*3, which is above max_replicas, 2"),
        (engines("name: a, command: [sh, '{port}'], min_replicas: 0"), "2: a needs `models`"),
        (engines(f"{COMMAND}, sleep: true"), "2: `sleep` is for vLLM and SGLang"),
        (engines("preset: llamacpp, model: m, adapters: {x: y}"), "2: .*the llamacpp preset has no `adapters`"),
        (
            engines(f"{COMMAND}, min_replicas: 0, memory: 9G", more="memory_budget: 8G"),
            "2: a can never fit: a replica needs 9GiB, and memory_budget is 8GiB$",
        ),
        (
            engines(f"{COMMAND}, min_replicas: 0, memory: 5G", f"{OTHER}, memory: 4G", more="memory_budget: 8G"),
            "2: a can never fit: .*other replicas that must run take 4GiB",
        ),
        (
            engines(
                *(
                    f"preset: vllm, model: m, role: {role}, min_replicas: 0, memory: 5G"
                    for role in ("prefill", "decode")
                ),
                more="memory_budget: 8G",
            ),
            "3: vllm-decode can never fit",
        ),
        (engines(f"{COMMAND}, min_replicas: 0, devices: 0", f"{OTHER}, devices: 0"), "2: .*b always has device 0"),
        (engines("preset: vllm, model: m, tp: 4", "preset: sglang, model: n, min_replicas: 0"), "3: .*0 are free"),
        ("fallbacks: {a: [b], b: [c], c: a}", "1: the fallbacks form a loop: a -> b -> c -> a"),
        ("fallbacks: {a: [a]}", "1: the fallbacks form a loop: a -> a"),
        ("aliases: {x: a}\nfallbacks: {b: [x]}", "2: `fallbacks` must name a model, not the alias x"),
        ("aliases: {x: {a: 0}}", "1: the alias x needs a model with a weight above 0"),
        ("aliases: {x: {a: 90%}}", "1: aliases.x.a must be a number"),
        (engines(f"{COMMAND}, tp: 2"), "2: unknown setting 'tp' .*it is for an entry with the `preset` of an HTTP"),
        (engines("preset: embedded, model: m, args: [x]"), "2: unknown setting 'args' .*it is for an entry with"),
        (engines("preset: vllm, model: m, boot_timeout: 5"), "2: unknown setting 'boot_timeout' .*settings.md lists"),
        (engines("preset: vllm, model: m, min_replica: 0"), "2: .*did you mean 'min_replicas'"),
        ("api_keys: [{key: k, allowed_models: [a]}]", "1: unknown setting 'allowed_models' in api_keys"),
    ],
)
def test_a_mistake_is_refused_at_its_line(text, message):
    with pytest.raises(SettingsError, match=f"^fleet.yaml:{message}"):
        loaded(text)


@pytest.mark.parametrize(
    ("text", "warning"),
    [
        (engines(f"{COMMAND}, replicas: 0"), "2: a has 0 replicas, so it never runs"),
        (engines(COMMAND, more="aliases: {x: typo}"), "3: the alias x names typo, which nothing here serves"),
        (engines(COMMAND, more="fallbacks: {a: [typo]}"), "3: `fallbacks` names typo"),
        (engines(COMMAND, OTHER, more="aliases: {a: b}"), "4: the alias a hides the model of that name"),
        (engines("preset: llamacpp, model: typo.gguf"), "2: llamacpp needs typo.gguf, which does not exist"),
        (engines(COMMAND, more="memory_budget: 1G"), "2: a states no `memory`"),
    ],
)
def test_a_likely_mistake_is_named(text, warning):
    (found,) = loaded(text).warnings
    assert found.startswith(f"fleet.yaml:{warning}")


def test_an_alias_of_a_model_that_only_its_engine_knows_is_no_mistake():
    assert loaded("upstreams: gpu:8000\naliases: {x: y}").warnings == []


def test_fallbacks_are_followed_nearest_first():
    settings = loaded("upstreams: gpu:8000\nfallbacks: {a: [b, c], b: [d, c]}").settings
    assert fallback_chains(settings) == {"a": ("b", "c", "d"), "b": ("d", "c")}


def test_entries_that_follow_the_load_may_use_any_device_that_no_fixed_count_holds():
    text = engines(
        "preset: vllm, model: org/small, min_replicas: 0",
        "preset: vllm, model: org/Large-2.5, min_replicas: 0, tp: 2",
        "preset: sglang, model: always",
    )
    places = {group.name: [",".join(replica.devices) for replica in group.replicas] for group in loaded(text).groups}
    assert places == {"vllm": ["1", "2", "3"], "Large-2.5": ["1,2"], "sglang": ["0", "1", "2", "3"]}


@pytest.mark.parametrize(
    ("keys", "sleeps"), [("min_replicas: 0", True), ("min_replicas: 0, sleep: false", False), ("replicas: 1", False)]
)
def test_vllm_on_a_gpu_sleeps_by_default_if_it_is_loaded_on_demand(keys, sleeps):
    command = loaded(engines(f"preset: vllm, model: m, {keys}")).groups[0].replicas[0].command
    assert (bool(command.sleep), "--enable-sleep-mode" in command.command) == (sleeps, sleeps)
