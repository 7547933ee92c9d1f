"""Loads a pipeline, and the variants of it that share its weights."""

import contextlib
import inspect
from pathlib import Path
from typing import Any

import diffusers
import transformers

from fleet.generator.errors import ModelError, first_line
from fleet.generator.fetch import pipeline_components, pipeline_variant


class Pipeline:
    """A diffusers pipeline, with the parameters of its call."""

    def __init__(self, call: Any) -> None:
        call.set_progress_bar_config(disable=True)
        self.call = call
        self.parameters = inspect.signature(call.__call__).parameters

    def takes(self, name: str) -> bool:
        return name in self.parameters

    def default(self, name: str) -> Any:
        """None if the call has no such parameter, or no default for it."""
        default = self.parameters[name].default if self.takes(name) else None
        return None if default is inspect.Parameter.empty else default

    def variant(self, auto_class: Any) -> "Pipeline | None":
        """The pipeline of another kind that has the same components, if diffusers knows one."""
        with contextlib.suppress(ValueError):
            variant = Pipeline(auto_class.from_pipe(self.call))
            return variant if variant.takes("callback_on_step_end") else None
        return None


def load_pipeline(directory: Path, device: Any, dtype: Any) -> Pipeline:
    for name, library in pipeline_components(directory).items():
        # diffusers imports whichever module the files name.
        if library not in ("diffusers", "transformers") and not hasattr(diffusers.pipelines, library):
            raise ModelError(f"the {name} of the pipeline in {directory} needs code from {library!r}; none is run")
    diffusers.utils.logging.disable_progress_bar()
    transformers.logging.disable_progress_bar()
    try:
        loaded = diffusers.DiffusionPipeline.from_pretrained(
            directory,
            dtype=dtype,
            variant=pipeline_variant(directory),
            use_safetensors=True,
            local_files_only=True,
            trust_remote_code=False,
        )
    except (OSError, ValueError, AttributeError) as error:
        raise ModelError(f"diffusers cannot load {directory} with no remote code: {first_line(error)}") from None
    pipeline = Pipeline(loaded.to(device))
    if missing := [name for name in ("prompt", "generator", "callback_on_step_end") if not pipeline.takes(name)]:
        raise ModelError(f"generators cannot run {type(loaded).__name__}, whose call has no {missing[0]}")
    return pipeline
