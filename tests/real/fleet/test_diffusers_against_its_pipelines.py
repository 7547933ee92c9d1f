"""Images and videos against the same pipeline, called directly with the same seed. The weights are random."""

import base64
import io
import json

import av
import diffusers
import numpy as np
import openai
import pytest
import torch
from PIL import Image

from fleet.generator.engine import EngineConfig, ModelError
from fleet.generator.engines.diffusers.engine import DiffusersEngine
from fleet.generator.engines.diffusers.media import read_image
from fleet.generator.task_engine import Refusal
from ipc.generation.tasks import RenderRequest
from tests.support.fleet import Fleet, wait_until
from tests.support.tiny_pipelines import write_image_pipeline, write_video_pipeline

pytestmark = pytest.mark.real

PROMPT = "the quick brown fox"
OPTIONS = {"num_inference_steps": 4, "guidance_scale": 3.5, "negative_prompt": "lazy dogs"}


def seeded(seed):
    return torch.Generator("cpu").manual_seed(seed)


def file_of(image, file_format="png"):
    file = io.BytesIO()
    image.save(file, file_format)
    return file.getvalue()


def difference(first, second):
    return np.abs(np.asarray(first, float) - np.asarray(second, float))


def assert_same(given, expected):
    """Another number of threads may round a pixel the other way."""
    assert difference(Image.open(io.BytesIO(base64.b64decode(given.b64_json))), expected).max() <= 1


@pytest.fixture(scope="module")
def image_folder(tmp_path_factory):
    return write_image_pipeline(tmp_path_factory.mktemp("images"))


@pytest.fixture(scope="module")
def pipeline(image_folder):
    return diffusers.DiffusionPipeline.from_pretrained(image_folder)


@pytest.fixture(scope="module")
def photo():
    return Image.fromarray(np.random.default_rng(0).integers(0, 256, (48, 80, 3), np.uint8))


class TestImages:
    @pytest.fixture(scope="class")
    @staticmethod
    def images(tmp_path_factory, image_folder):
        with Fleet(tmp_path_factory.mktemp("fleet"), "--model", image_folder) as fleet:
            yield fleet.openai().images

    def test_each_image_is_the_pipeline_s_for_its_seed(self, images, pipeline):
        reply = images.generate(prompt=PROMPT, n=2, size="96x64", extra_body={"seed": 7, **OPTIONS})
        expected = [pipeline(PROMPT, width=96, height=64, generator=seeded(s), **OPTIONS).images[0] for s in (7, 8)]
        assert difference(*expected).mean() > 10
        for given, image in zip(reply.data, expected, strict=True):
            assert_same(given, image)

    def test_a_random_seed_is_reported_and_the_size_is_the_model_s(self, images, pipeline):
        reply = images.generate(prompt=PROMPT, extra_body=OPTIONS)
        assert reply.size == "64x64"
        assert_same(reply.data[0], pipeline(PROMPT, generator=seeded(reply.data[0].seed), **OPTIONS).images[0])

    @pytest.mark.parametrize("file_format", ["jpeg", "webp"])
    def test_other_formats(self, images, file_format):
        reply = images.generate(prompt=PROMPT, output_format=file_format, output_compression=50, extra_body=OPTIONS)
        assert Image.open(io.BytesIO(base64.b64decode(reply.data[0].b64_json))).format == file_format.upper()

    def test_an_edit_is_the_image_to_image_pipeline_s(self, images, pipeline, photo):
        reply = images.edit(image=file_of(photo), prompt=PROMPT, extra_body={"seed": 3, "strength": 0.5, **OPTIONS})
        edit = diffusers.StableDiffusionImg2ImgPipeline(**pipeline.components, requires_safety_checker=False)
        assert_same(reply.data[0], edit(PROMPT, image=photo, strength=0.5, generator=seeded(3), **OPTIONS).images[0])

    def test_a_mask_s_transparent_or_white_part_is_inpainted(self, images, pipeline, photo):
        white = Image.new("L", photo.size)
        white.paste(255, (0, 0, 40, 24))
        transparent = photo.convert("RGBA")
        transparent.paste((0, 0, 0, 0), (0, 0, 40, 24))
        inpaint = diffusers.StableDiffusionInpaintPipeline(**pipeline.components, requires_safety_checker=False)
        expected = inpaint(PROMPT, photo, white, width=80, height=48, generator=seeded(3), **OPTIONS).images[0]
        for mask in (white, transparent):
            reply = images.edit(
                image=file_of(photo), mask=file_of(mask), prompt=PROMPT, extra_body={"seed": 3, **OPTIONS}
            )
            assert_same(reply.data[0], expected)

    def test_a_bad_upload_gets_a_400_that_names_it(self, images, photo):
        for fields, cause in [
            ({"image": b"not an image"}, "`image` must be a PNG"),
            ({"image": file_of(photo, "tiff")}, "`image` must be a PNG"),
            ({"image": file_of(photo)[:2000]}, "`image` is damaged"),
            ({"image": file_of(Image.new("1", (8000, 16)))}, "is 8000x16"),
            ({"image": [file_of(photo)] * 2}, "takes one `image`"),
            ({"image": file_of(photo), "mask": file_of(photo.resize((16, 16)))}, "`mask` must have the size"),
            ({"image": file_of(photo), "extra_body": {"num_inference_steps": 1}}, "must be 1 at least"),
        ]:
            with pytest.raises(openai.BadRequestError, match=cause):
                images.edit(prompt=PROMPT, **fields)
        with pytest.raises(openai.BadRequestError, match="takes no `strength`"):
            images.generate(prompt=PROMPT, extra_body={"strength": 0.5})


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # The client marks its video methods so.
def test_a_video_has_the_pipeline_s_frames(tmp_path):
    folder = write_video_pipeline(tmp_path / "model")
    with Fleet(tmp_path, "--model", folder) as fleet:
        videos = fleet.openai().videos
        job = videos.create(prompt=PROMPT, size="64x32", seconds="1", extra_body={"seed": 5, "fps": 8, **OPTIONS})
        wait_until(lambda: videos.retrieve(job.id).status == "completed", "the video", 90)
        job = videos.retrieve(job.id)
        content = videos.download_content(job.id).content

        refused = videos.create(prompt=PROMPT, size="72x32", extra_body={"num_frames": 5})
        assert "divisible by 16" in wait_until(lambda: videos.retrieve(refused.id).error, "the refusal").message
        with pytest.raises(openai.BadRequestError, match="A video may have"):
            videos.create(prompt=PROMPT, size="4096x4096")
        with pytest.raises(openai.BadRequestError, match="takes no `input_reference`"):
            videos.create(prompt=PROMPT, input_reference=("a.png", b"image", "image/png"))

    assert (job.size, job.seconds, job.progress) == ("64x32", "1.125", 100)
    with av.open(io.BytesIO(content)) as container:
        assert container.streams.video[0].average_rate == 8
        frames = [frame.to_image().convert("L") for frame in container.decode(video=0)]
    pipeline = diffusers.DiffusionPipeline.from_pretrained(folder)

    def distance(seed):
        output = pipeline(
            PROMPT, width=64, height=32, num_frames=9, generator=seeded(seed), output_type="pil", **OPTIONS
        )
        return difference(frames, [frame.convert("L") for frame in output.frames[0]]).mean()

    assert distance(5) < min(3, distance(6) / 2)  # H.264 is lossy.


def test_progress_follows_the_steps_and_a_cancel_between_them_leaves_the_engine_sound(image_folder):
    engine = DiffusersEngine(EngineConfig(directory=image_folder), "image")
    request, shares = RenderRequest(prompt=PROMPT, seed=1, format="png", steps=4, count=2), []
    undisturbed = engine.render(request, shares.append)
    assert shares == [step / 8 for step in range(1, 9)]

    def cancel(share):
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        engine.render(request, cancel)
    assert engine.render(request, shares.append) == undisturbed
    with pytest.raises(Refusal, match="The model refuses"):
        engine.render(RenderRequest(prompt=PROMPT, seed=1, format="png", size=(60, 60)), shares.append)


def test_a_shape_that_the_model_cannot_make_is_refused_rather_than_failed(tmp_path):
    engine = DiffusersEngine(EngineConfig(directory=write_video_pipeline(tmp_path)), "video")
    with pytest.raises(Refusal, match="The model refuses"):
        engine.render(RenderRequest(prompt=PROMPT, seed=1, format="mp4", size=(528, 16), frames=5), lambda share: None)


def test_an_upload_in_16_bit_grey_keeps_its_levels():
    levels = np.arange(256, dtype=np.uint16).reshape(16, 16)
    image = read_image(file_of(Image.fromarray(levels * 257)), "image")
    assert difference(image.convert("L"), levels).max() <= 1


def test_a_pipeline_with_only_fp16_weights_loads_and_one_with_its_own_code_does_not(tmp_path):
    folder = write_image_pipeline(tmp_path, variant="fp16")
    DiffusersEngine(EngineConfig(directory=folder), "image")
    index = json.loads((folder / "model_index.json").read_text())
    (folder / "model_index.json").write_text(json.dumps(index | {"unet": ["their_unet", "UNet"]}))
    (folder / "unet/their_unet.py").write_text("raise SystemExit('it ran')")
    with pytest.raises(ModelError, match="needs code from 'their_unet'"):
        DiffusersEngine(EngineConfig(directory=folder), "image")
