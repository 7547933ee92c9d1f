"""From a folder or a hub id, `owner/name[@revision]`, to a local directory. A model's code is never fetched."""

import io
import json
import os
import re
import time
from collections.abc import Callable, Iterable, Iterator
from pathlib import Path
from typing import Annotated, Any, TypeVar

import msgspec

from fleet.generator.errors import ModelError, first_line
from ipc.generation.tasks import EMBED, MODULES, PIPELINE_INDEX, task_of

T = TypeVar("T")
ProgressCallback = Callable[[str], None]

TOKENIZER = "tokenizer.json"
CONFIG = "config.json"
_WEIGHTS = "model.safetensors"
_WEIGHTS_INDEX = "model.safetensors.index.json"
# In the order of download. The files that `_missing` checks come last, so that an interrupted download is noticed.
_SMALL_FILES = (
    "chat_template.jinja",
    "chat_template.json",
    "generation_config.json",
    "special_tokens_map.json",
    "sentence_bert_config.json",
    "config_sentence_transformers.json",
    MODULES,
    "tokenizer_config.json",
    _WEIGHTS_INDEX,
    CONFIG,
    TOKENIZER,
)
_HUB_ID = re.compile(r"(?P<repository>(\w[\w.-]*/)?\w[\w.-]*)(@(?P<revision>\w[\w./+-]{0,199}))?", re.ASCII)
_REPORT_SECONDS = 1.0
_READABLE = f"Fleet reads Hugging Face models with {TOKENIZER} and safetensors, and diffusers pipelines in safetensors"
# The files of a pipeline's component. A variant's name, such as `fp16`, follows a dot.
_COMPONENT_WEIGHTS = re.compile(r"[\w-]+\.safetensors(\.index\.json)?")
_COMPONENT_FP16_WEIGHTS = re.compile(r"[\w-]+\.(fp16[\w-]*\.safetensors|safetensors\.index\.fp16\.json)")
_COMPONENT_DATA = re.compile(r"[\w-]+\.(json|txt|model|jinja)")


class _Module(msgspec.Struct):
    """An entry of modules.json."""

    type: str
    path: Annotated[str, msgspec.Meta(pattern=r"^(\w[\w.-]*)?$")]


def fetch_model(model: str, *, weights: bool | None, progress: ProgressCallback = lambda text: None) -> Path:
    """Returns the model's folder, after downloading it unless it is local or cached.

    `progress` may be called from another thread. With `weights=None`, weights are fetched if the model has any.
    """
    if cached := find_model(model, weights=weights):
        return cached
    from huggingface_hub import errors

    try:
        return _download(model, weights, progress)
    except ModelError:
        raise
    except errors.GatedRepoError:
        raise ModelError(f"the model {model} is gated: accept its terms on the hub and set HF_TOKEN") from None
    except errors.RevisionNotFoundError:
        repository, revision = _parse_hub_id(model)
        raise ModelError(f"the model {repository} has no branch, tag or commit {revision!r} on the hub") from None
    except errors.RepositoryNotFoundError:
        raise ModelError(
            f"{model!r} is neither a folder nor a model on the hub (a private one needs HF_TOKEN)"
        ) from None
    except Exception as error:  # The hub's client lets through the errors of whichever HTTP library it uses.
        folder = _snapshot(model)
        if folder and not _missing(folder, weights):
            return folder
        cause = first_line(error) or type(error).__name__
        raise ModelError(f"{model!r} is not a folder, is not cached and could not be downloaded: {cause}") from None


def find_model(model: str, *, weights: bool | None) -> Path | None:
    """Returns the model's folder without using the network, or None for a hub id that is not cached."""
    folder = Path(os.path.expanduser(model))
    if model and os.path.isdir(folder):
        _require(folder, weights, f"the model folder {folder}")
        return folder.resolve()
    if os.path.exists(folder) and model:
        raise ModelError(f"the model {model} is a file: give the folder that holds its {CONFIG} and safetensors")
    cached = _snapshot(model)
    if cached is None or _missing(cached, weights is not False):
        return None
    if (cached / PIPELINE_INDEX).exists():
        return cached
    # Another program may have cached a tokenizer without its chat template, or an encoder without its pooling.
    needed = ["tokenizer_config.json", *([MODULES] if task_of(cached) == EMBED else [])]
    return cached if all((cached / name).exists() for name in needed) else None


def weight_files(folder: Path) -> list[Path]:
    """The safetensors files that the folder ought to hold."""
    if (folder / _WEIGHTS).exists() or not (folder / _WEIGHTS_INDEX).exists():
        return [folder / _WEIGHTS]
    shards = read_json(folder / _WEIGHTS_INDEX).get("weight_map")
    if not isinstance(shards, dict) or not all(re.fullmatch(r"[^/]+\.safetensors", str(v)) for v in shards.values()):
        raise ModelError(f"{folder / _WEIGHTS_INDEX} must map tensors to safetensors files in the same folder")
    return [folder / name for name in sorted(set(shards.values()))]


def sentence_modules(folder: Path) -> list[tuple[str, Path]]:
    """The class and the folder of each module of a sentence-transformers model. Empty for any other model."""
    if not (folder / MODULES).exists():
        return []
    modules = _read_as(folder / MODULES, list[_Module])
    return [(module.type.rpartition(".")[2], folder / module.path) for module in modules]


def pipeline_components(folder: Path) -> dict[str, str]:
    """The library of each component of a diffusers pipeline, by the name of the component's folder."""
    entries = read_json(folder / PIPELINE_INDEX).items()
    return {
        name: entry[0]
        for name, entry in entries
        if re.fullmatch(r"[a-z]\w*", name) and isinstance(entry, list) and len(entry) == 2 and isinstance(entry[0], str)
    }


def pipeline_variant(folder: Path) -> str | None:
    """`fp16` if a component has its weights only under that name."""
    for component in pipeline_components(folder):
        names = _component_weights(path.name for path in folder.glob(f"{component}/*"))
        if any(map(_COMPONENT_FP16_WEIGHTS.fullmatch, names)):
            return "fp16"
    return None


def read_json(path: Path) -> dict[str, Any]:
    return _read_as(path, dict[str, Any])


def _read_as(path: Path, shape: type[T]) -> T:
    try:
        return msgspec.convert(json.loads(path.read_bytes()), shape)
    except (OSError, ValueError) as error:
        raise ModelError(f"cannot read {path}: {error}") from None


def cache_directory() -> Path:
    """Where Fleet keeps what it can make again."""
    if from_systemd := os.environ.get("CACHE_DIRECTORY"):
        return Path(from_systemd.partition(":")[0])
    return Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache") / "fleet"


def _parse_hub_id(model: str) -> tuple[str, str | None]:
    """The repository, and the branch, tag or commit if one is named."""
    match = _HUB_ID.fullmatch(model)
    if not match or "--" in match["repository"] or ".." in model:
        raise ModelError(
            f"the model {model!r} is neither a folder nor a hub id such as owner/name or owner/name@revision"
        )
    return match["repository"], match["revision"]


def _hub_cache() -> Path | None:
    """The folder for downloads. None means the hub's default, which a service with no home cannot write to."""
    chosen = any(os.environ.get(name) for name in ("HF_HOME", "HF_HUB_CACHE"))
    return cache_directory() / "hub" if os.environ.get("CACHE_DIRECTORY") and not chosen else None


def _snapshot(model: str) -> Path | None:
    repository, revision = _parse_hub_id(model)
    from huggingface_hub import try_to_load_from_cache

    try:
        found = [
            try_to_load_from_cache(repository, name, revision=revision, cache_dir=_hub_cache())
            for name in (TOKENIZER, PIPELINE_INDEX)
        ]
    except ValueError as error:
        raise ModelError(f"the model {model!r} is neither a folder nor a hub id: {error}") from None
    return next((Path(path).parent for path in found if isinstance(path, str)), None)


def _missing(folder: Path, weights: bool | None) -> list[str]:
    if (folder / PIPELINE_INDEX).exists():
        return _missing_of_pipeline(folder) if weights else []
    wanted = [folder / TOKENIZER]
    if weights:
        wanted += [folder / CONFIG, *weight_files(folder), *_module_files(folder)]
    return [str(path.relative_to(folder)) for path in wanted if not path.is_file()]


def _missing_of_pipeline(folder: Path) -> list[str]:
    missing = []
    for component in pipeline_components(folder):
        names = [path.name for path in folder.glob(f"{component}/*")]
        if not any(name.endswith(CONFIG) for name in names):
            missing.append(f"{component}/*{CONFIG}")
        elif CONFIG in names and not _component_weights(names):
            missing.append(f"{component}/*.safetensors")
    return missing


def _component_weights(names: Iterable[str]) -> list[str]:
    names = sorted(names)
    return list(filter(_COMPONENT_WEIGHTS.fullmatch, names)) or list(filter(_COMPONENT_FP16_WEIGHTS.fullmatch, names))


def _pipeline_files(folder: Path, listed: set[str]) -> Iterator[str]:
    """Each component's configs come last, so that an interrupted download is noticed."""
    for component in pipeline_components(folder):
        names = [name.partition("/")[2] for name in listed if name.startswith(f"{component}/")]
        data = sorted(filter(_COMPONENT_DATA.fullmatch, names), key=lambda name: (name.endswith(CONFIG), name))
        yield from (f"{component}/{name}" for name in (*_component_weights(names), *data))


def _weight_files_to_download(folder: Path, listed: set[str]) -> list[str]:
    own_weights = [folder / _WEIGHTS] if _WEIGHTS in listed else weight_files(folder)
    return [str(path.relative_to(folder)) for path in (*_module_files(folder), *own_weights)]


def _module_files(folder: Path) -> list[Path]:
    names = {"Pooling": [CONFIG], "Dense": [CONFIG, _WEIGHTS]}
    return [path / name for kind, path in sentence_modules(folder) for name in names.get(kind, ())]


def _require(folder: Path, weights: bool | None, name: str) -> None:
    if missing := _missing(folder, weights):
        raise ModelError(_missing_files_message(name, missing))


def _missing_files_message(name: str, missing: Iterable[str]) -> str:
    return f"{name} has no {', '.join(missing)}: {_READABLE}"


def _download(model: str, weights: bool | None, progress: ProgressCallback) -> Path:
    from huggingface_hub import HfApi, hf_hub_download

    repository, revision = _parse_hub_id(model)
    progress(f"looking up {model}")
    listed = {file.rfilename for file in HfApi().model_info(repository, revision=revision, timeout=20).siblings or ()}
    is_pipeline = PIPELINE_INDEX in listed
    if not (is_pipeline or TOKENIZER in listed):
        raise ModelError(_missing_files_message(f"the model {model}", [TOKENIZER]))

    def download(name: str, at: str | None) -> Path:
        bar = _progress_bar(f"downloading {model}: {name}", progress)
        return Path(hf_hub_download(repository, name, revision=at, cache_dir=_hub_cache(), tqdm_class=bar)).parent

    # Take the other files from the first file's commit, so that a push meanwhile cannot mix two versions.
    first, *rest = [PIPELINE_INDEX] if is_pipeline else [name for name in _SMALL_FILES if name in listed]
    folder = download(first, revision)
    for name in rest:
        download(name, folder.name)
    if weights is not False:
        for name in _pipeline_files(folder, listed) if is_pipeline else _weight_files_to_download(folder, listed):
            if name in listed:
                download(name, folder.name)
    _require(folder, weights, f"the model {model}")
    return folder


def _progress_bar(title: str, progress: ProgressCallback) -> Any:
    from tqdm import tqdm  # type: ignore[import-untyped]

    class _Bar(tqdm):  # type: ignore[misc]
        def __init__(self, *arguments: Any, total: int | None = None, initial: int = 0, **_: Any) -> None:
            super().__init__(total=total, initial=initial, file=io.StringIO(), disable=True)
            self._due = 0.0

        def update(self, n: float | None = 1) -> None:
            self.n += n or 0
            if self.total and self.total > 2**20 and (time.monotonic() >= self._due or self.n >= self.total):
                self._due = time.monotonic() + _REPORT_SECONDS
                progress(f"{title}, {self.n / 1e6:.0f} of {self.total / 1e6:.0f} MB")

    return _Bar
