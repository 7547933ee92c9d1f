"""Turns a request into the call of a pipeline."""

from collections.abc import Callable
from typing import Any

import diffusers
import torch

from fleet.generator.engine import EngineConfig, ModelError
from fleet.generator.engines.catalog import DiffusersOptions, parse_options
from fleet.generator.engines.diffusers import media
from fleet.generator.engines.diffusers.pipelines import Pipeline, load_pipeline
from fleet.generator.engines.transformers.loading import open_device
from fleet.generator.task_engine import Media, Refusal
from ipc.generation.tasks import MAX_FRAMES, SIZE_STEP, VIDEO, RenderRequest

_DEFAULT_FPS = 16
_USUAL_SIDE = 768  # assumed of a pipeline whose call has no default size
_MAX_VIDEO_PIXELS = 2**28  # over all frames: 12 seconds of 1280x720 at 24 frames a second
# The names under which video pipelines keep the number of frames that make one latent frame.
_TEMPORAL_FACTORS = ("vae_scale_factor_temporal", "vae_temporal_compression_ratio", "vae_temporal_scale_factor")


class DiffusersEngine:
    """A `Renderer`."""

    def __init__(self, config: EngineConfig, task: str) -> None:
        options = parse_options(DiffusersOptions, config.options)
        torch.set_num_threads(options.threads or config.threads)
        device = open_device(options.device, config.index)
        # Half precision is slow on most CPUs.
        dtype = options.dtype or ("float32" if device.type == "cpu" or config.precision == "fp32" else "bfloat16")
        config.progress(f"loading the pipeline onto {device}")
        self._base = base = load_pipeline(config.directory, device, getattr(torch, dtype))
        self._is_video = task == VIDEO
        if self._is_video != base.takes("num_frames"):
            raise ModelError(f"generators cannot run {type(base.call).__name__} for the task {task!r}")
        self._from_image = base if base.takes("image") else base.variant(diffusers.AutoPipelineForImage2Image)
        self._inpaint = base if base.takes("mask_image") else base.variant(diffusers.AutoPipelineForInpainting)
        self._image_field = "input_reference" if self._is_video else "image"
        self._fps = options.fps or base.default("frame_rate") or base.default("fps") or _DEFAULT_FPS

    def check(self, request: RenderRequest) -> None:
        self._arguments(request, self._pipeline_for(request))
        sizes = [media.open_upload(file, self._image_field).size for file in request.images]
        if request.mask and media.open_upload(request.mask, "mask").size != sizes[0]:
            raise Refusal("`mask` must have the size of `image`.")

    def render(self, request: RenderRequest, on_step: Callable[[float], None]) -> Media:
        pipeline = self._pipeline_for(request)
        arguments = self._arguments(request, pipeline) | self._image_arguments(request, pipeline)
        outputs = [_run(pipeline, arguments, request, index, on_step) for index in range(request.count)]
        if self._is_video:
            frames = outputs[0].frames[0]
            fps = request.fps or self._fps
            return Media(files=[media.encode_video(frames, fps)], size=frames[0].size, seconds=len(frames) / fps)
        images = [output.images[0] for output in outputs]
        files = [media.encode_image(image, request.format, request.quality) for image in images]
        return Media(files=files, size=images[0].size)

    def _pipeline_for(self, request: RenderRequest) -> Pipeline:
        if not request.images:
            if self._base.takes("image") and self._base.parameters["image"].default is not None:
                raise Refusal(f"This model needs an `{self._image_field}` to start from.")
            return self._base
        pipeline = self._inpaint if request.mask else self._from_image
        if pipeline is None:
            raise Refusal(f"This model takes no `{'mask' if request.mask else self._image_field}`.")
        if len(request.images) > 1 and pipeline.takes("strength"):  # It would take them as a batch.
            raise Refusal(f"This model takes one `{self._image_field}`.")
        return pipeline

    def _arguments(self, request: RenderRequest, pipeline: Pipeline) -> dict[str, Any]:
        given = {
            "prompt": request.prompt,
            "negative_prompt": request.negative_prompt,
            "num_inference_steps": request.steps,
            "guidance_scale": request.guidance_scale,
            "strength": request.strength,
        }
        arguments: dict[str, Any] = {name: value for name, value in given.items() if value is not None}
        if unknown := [name for name in arguments if not pipeline.takes(name)]:
            raise Refusal(f"This model takes no `{unknown[0]}` in such a request.")
        if request.size and pipeline.takes("width"):
            arguments["width"], arguments["height"] = request.size
        elif request.size and not request.images:
            raise Refusal("This model takes no `size`.")
        strength = request.strength or pipeline.default("strength")
        steps = request.steps or pipeline.default("num_inference_steps")
        if strength and steps and strength * steps < 1:
            raise Refusal(f"`strength` ({strength:g}) times `num_inference_steps` ({steps}) must be 1 at least.")
        if self._is_video:
            arguments |= self._video_arguments(request, pipeline)
        return arguments

    def _video_arguments(self, request: RenderRequest, pipeline: Pipeline) -> dict[str, Any]:
        fps = request.fps or self._fps
        arguments = {name: fps for name in ("frame_rate", "fps") if pipeline.takes(name)}
        frames = request.frames
        if frames is None and request.seconds is not None:
            # Such a pipeline makes one first frame, and then whole groups.
            group = max(getattr(pipeline.call, name, 0) for name in _TEMPORAL_FACTORS)
            frames = round(request.seconds * fps / group) * group + 1 if group else max(1, round(request.seconds * fps))
        if frames is not None:
            arguments["num_frames"] = frames
        frames = frames or pipeline.default("num_frames") or 1
        width, height = request.size or [pipeline.default(side) or _USUAL_SIDE for side in ("width", "height")]
        if frames > MAX_FRAMES or frames * width * height > _MAX_VIDEO_PIXELS:
            raise Refusal(f"A video may have {MAX_FRAMES} frames, and {_MAX_VIDEO_PIXELS} pixels in all of them.")
        return arguments

    def _image_arguments(self, request: RenderRequest, pipeline: Pipeline) -> dict[str, Any]:
        images = [media.read_image(file, self._image_field) for file in request.images]
        if not images:
            return {}
        arguments: dict[str, Any] = {}
        mask = media.read_mask(request.mask) if request.mask else None
        # A pipeline that paints over its input gives a result of the input's size.
        if pipeline.takes("strength") or not pipeline.takes("width"):
            size = request.size or tuple(side - side % SIZE_STEP for side in images[0].size)
            images = [image.resize(size) for image in images]
            mask = mask and mask.resize(size)
            if pipeline.takes("width"):
                arguments["width"], arguments["height"] = size
        arguments["image"] = images[0] if len(images) == 1 else images
        if mask:
            arguments["mask_image"] = mask
        return arguments


def _run(
    pipeline: Pipeline, arguments: dict[str, Any], request: RenderRequest, index: int, on_step: Callable[[float], None]
) -> Any:
    """Makes one of the request's results, by itself, so that `n` changes neither the result nor the memory needed."""
    has_started = False

    def on_step_end(call: Any, step: int, timestep: Any, tensors: dict[str, Any]) -> dict[str, Any]:
        nonlocal has_started
        has_started = True
        steps = getattr(call, "num_timesteps", None) or len(call.scheduler.timesteps)
        on_step((index + min((step + 1) / steps, 1)) / request.count)
        return tensors

    # Noise is drawn on the CPU, so that a seed means the same on every device.
    generator = torch.Generator("cpu").manual_seed(request.seed + index)
    try:
        return pipeline.call(**arguments, generator=generator, output_type="pil", callback_on_step_end=on_step_end)
    except torch.OutOfMemoryError:
        raise Refusal("The request needs more memory than the device has; ask for a smaller result.") from None
    except (ValueError, RuntimeError) as error:
        # A size or a length that the model cannot make shows as a mismatch of shapes in the first step.
        sets_shape = request.size or request.frames or request.seconds
        if has_started or (isinstance(error, RuntimeError) and not sets_shape):
            raise
        raise Refusal(f"The model refuses the request: {str(error)[:300]}") from None
