"""What a prompt's images may be, and how the rest are refused."""

import math
import struct
import sys
import zlib

import numpy as np
import pytest
import torch
from PIL import Image, ImageFile
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

from jumar import LLM, ConfigError, RequestError
from jumar.config.options import EngineOptions
from jumar.executor.startup import load_chosen_config, model_source
from tests.support.engine import engine_of
from tests.support.images import ANSWERED, MARKER, MAX_PIXELS, PAD, asking, data_url, noise, prompt, saved

IMAGE = noise(84, 56)
GREY = IMAGE.convert("L")


@pytest.fixture(scope="module")
def inputs(llm):
    return engine_of(llm).inputs


def patches(inputs, given):
    encoded = (
        inputs.encode_chat(asking(data_url(given)))
        if isinstance(given, bytes)
        else inputs.encode(prompt("#", given))
    )
    return encoded.images[0].patches.astype(int)


def turned(format):
    exif = Image.Exif()
    exif[0x112] = 6
    return saved(IMAGE.rotate(90, expand=True), format, exif=exif, lossless=True)


def half_clear():
    alpha = np.zeros((56, 84, 1), np.uint8)
    alpha[:, 42:] = 255
    return Image.fromarray(np.dstack([IMAGE, alpha])), Image.fromarray(
        np.where(alpha, IMAGE, 255).astype(np.uint8)
    )


def claiming(width, height):
    """A PNG of a few bytes whose header names this size."""
    content = saved(Image.new("L", (1, 1)))
    header = b"IHDR" + struct.pack(">2I", width, height) + content[24:29]
    return content[:12] + header + struct.pack(">I", zlib.crc32(header)) + content[33:]


def with_more_scans(count):
    content = saved(IMAGE, "JPEG", progressive=True)
    return content[:-2] + count * content[content.rindex(b"\xff\xda") : -2] + content[-2:]


DEEP = Image.fromarray(np.asarray(GREY).astype(np.uint16) * 257)
FORMS = {
    **{format: (saved(IMAGE, format), IMAGE) for format in ("PNG", "BMP", "TIFF")},
    **{f"{format} on its side": (turned(format), IMAGE) for format in ("PNG", "WEBP", "TIFF")},
    "broken EXIF": (saved(IMAGE, exif=b"Exif\0\0nonsense"), IMAGE),
    "alpha": (saved(half_clear()[0]), half_clear()[1]),
    "a clear colour": (
        saved(Image.new("P", IMAGE.size), "GIF", transparency=0),
        Image.new("RGB", IMAGE.size, "white"),
    ),
    "an animation": (saved(IMAGE, save_all=True, append_images=[noise(84, 56, 1)]), IMAGE),
    "greyscale": (saved(GREY), GREY.convert("RGB")),
    "16 bits": (saved(DEEP), GREY.convert("RGB")),
    "16 bits in 32": (DEEP.convert("I"), GREY.convert("RGB")),
    "floats": (Image.fromarray(np.asarray(GREY, np.float32) / 255), GREY.convert("RGB")),
    "an array": (np.asarray(IMAGE), IMAGE),
    "channels first": (torch.tensor(np.asarray(IMAGE)).permute(2, 0, 1), IMAGE),
}


@pytest.mark.parametrize("form", FORMS)
def test_an_image_is_read_as_a_viewer_shows_it(inputs, form):
    given, seen = FORMS[form]
    assert np.array_equal(patches(inputs, given), patches(inputs, seen))


@pytest.mark.parametrize("progressive", [False, True])
def test_a_cmyk_photo_on_its_side(inputs, progressive):
    upright = Image.new("RGB", (84, 56), (200, 30, 90))
    upright.paste((10, 120, 240), (0, 0, 32, 56))
    exif = Image.Exif()
    exif[0x112] = 8
    on_its_side = upright.rotate(-90, expand=True).convert("CMYK")
    photo = saved(on_its_side, "JPEG", exif=exif, quality=100, progressive=progressive)
    assert np.abs(patches(inputs, photo) - patches(inputs, upright)).mean() < 1


def test_chat_parts_are_written_by_the_processors_template(llm, oracle):
    other = noise(60, 60, 1)
    messages = asking(data_url(saved(IMAGE)))
    messages[0]["content"].append({"type": "image_pil", "image_pil": other})
    outputs = llm.chat(messages, ANSWERED, use_tqdm=False)
    expected = prompt("<|im_start|>user\n#What is it?#<|im_end|>\n<|im_start|>assistant\n", IMAGE, other)
    oracle.assert_parity([expected], outputs)
    assert messages[0]["content"][0]["type"] == "image_url"


def test_a_template_that_knows_only_strings_gets_markers(inputs):
    encoded = inputs.encode_chat(
        asking(data_url(saved(IMAGE))), chat_template="{{ '>' + messages[0].content }}"
    )
    assert (encoded.text, len(encoded.images)) == (f">{MARKER}\nWhat is it?", 1)


def test_token_ids_may_be_expanded_already(inputs):
    first = inputs.encode(prompt("a#b#", IMAGE, GREY))
    again = inputs.encode({"prompt_token_ids": first.token_ids, "multi_modal_data": {"image": (IMAGE, GREY)}})
    assert (again.token_ids, again.cache_keys) == (first.token_ids, first.cache_keys)


def test_pixel_bounds(folder, llm, oracle):
    large, small = noise(400, 300), noise(30, 20)
    sizes = {"min_pixels": 6000, "max_pixels": 12000}
    given = [prompt("##", large, small, mm_processor_kwargs=sizes)]
    outputs = llm.generate(given, ANSWERED, use_tqdm=False)
    size = {"shortest_edge": 6000, "longest_edge": 12000}
    oracle.assert_parity(given, outputs, size=size)
    with LLM(folder, mm_processor_kwargs=sizes, enforce_eager=True) as other:
        assert (
            engine_of(other).inputs.encode(prompt("##", large, small)).token_ids
            == outputs[0].prompt_token_ids
        )


@pytest.mark.parametrize(("least", "most"), [(4, 1280), (1280, 1280), (1000, 1280), (4, 64), (1, 1)])
def test_the_towers_memory_is_planned_for_the_largest_scaled_image(folder, least, most):
    least, most = least * 28**2, most * 28**2
    sizes = {"min_pixels": least, "max_pixels": most}
    options = EngineOptions(str(folder), mm_processor_kwargs=sizes, max_model_len=4096)
    planned = load_chosen_config(options, model_source(options)).images.most_tokens
    shapes = [(side, side * tenths // 10) for side in (10, 47, 1003) for tenths in range(10, 2001)]
    largest = max(math.prod(smart_resize(*shape, 28, least, most)) for shape in shapes) // 28**2
    assert largest <= planned <= 1.1 * largest + 2


@pytest.fixture
def nothing_is_decoded(monkeypatch):
    monkeypatch.setattr(ImageFile.ImageFile, "load", lambda self: pytest.fail("an image was decoded"))


URL = data_url(saved(IMAGE))
PART = {"type": "video_url", "video_url": {"url": "data:video/mp4;base64,AAAA"}}
BAD_CHATS = {
    "more than 80000000 pixels": asking(data_url(claiming(9000, 9000))),
    "image 1 has more than 80000000": asking(data_url(claiming(2**20, 2**20))),
    "more than 100 scans": asking(data_url(with_more_scans(100))),
    "URL of more than 16384 characters": asking("file://" + "/a" * 9000),
    "is 402 by 2 pixels": asking(data_url(claiming(402, 2))),
    "has 10 images, but may have 9": asking(*[URL] * 10),
    "too long.*image 1 takes 64": asking(data_url(claiming(999, 999)), text="a" * 450),
    "none of the formats JPEG": asking(data_url(b"%!PS-Adobe-3.0 EPSF-3.0\n%%BoundingBox: 0 0 9 9\n")),
    "none of the formats": asking("data:image/png;base64,"),
    "not valid base64": asking("data:image/png;base64,é?"),
    "without base64": asking("data:image/png,abc"),
    "starts with data:": asking("cat.png"),
    "must be an object such as": asking(None),
    "'video_url', but video is not supported": [{"role": "user", "content": [PART]}],
    "is a video": asking(PART["video_url"]["url"]),
    "'input_audio'; use text": [{"role": "user", "content": [{"type": "input_audio"}]}],
    "images is 1, but the number of placeholders in the prompt is 2": [
        {"role": "system", "content": MARKER},
        *asking(URL),
    ],
}
BAD_PROMPTS = {
    "images is 0, but the number of placeholders in the prompt is 1": MARKER,
    "images is 2, but the number of placeholders in the prompt is 1": prompt("#", IMAGE, IMAGE),
    "images is 1, but the number of placeholders in the prompt is 0": prompt("a", IMAGE),
    "takes 6 tokens, but has 2": {"prompt_token_ids": [PAD, PAD], "multi_modal_data": {"image": IMAGE}},
    "images is 0, but the number of placeholders in the prompt is 2": {"prompt_token_ids": [1, PAD, PAD]},
    "images is 0, but the number of placeholders in the prompt is 3": [PAD, PAD, PAD],
    "placeholder for a video": "<|video_pad|>",
    "multi_modal_data: video is not supported": {
        "prompt": "a",
        "multi_modal_data": {"video": np.ones((2, 9, 9, 3))},
    },
    "not 'audio'": {"prompt": "a", "multi_modal_data": {"audio": 1}},
    "must be a dict": {"prompt": "a", "multi_modal_data": IMAGE},
    "must be a PIL image.*str": prompt("#", "cat.png"),
    "uint8 array": prompt("#", np.ones((9, 9, 3))),
    "is 0 by 0": prompt("#", Image.new("RGB", (0, 0))),
    f"keeps memory for {MAX_PIXELS}": prompt("#", IMAGE, mm_processor_kwargs={"max_pixels": MAX_PIXELS + 1}),
    "takes 128 tokens once it is scaled up to min_pixels": prompt(
        "#", noise(126, 2), mm_processor_kwargs={"min_pixels": MAX_PIXELS}
    ),
    "above max_pixels": prompt("#", IMAGE, mm_processor_kwargs={"min_pixels": MAX_PIXELS + 1}),
    "whole number": prompt("#", IMAGE, mm_processor_kwargs={"max_pixels": "many"}),
    "not 'do_resize'": prompt("#", IMAGE, mm_processor_kwargs={"do_resize": False}),
}


@pytest.mark.parametrize("message", [*BAD_CHATS, *BAD_PROMPTS])
def test_refusals_come_before_decoding(llm, nothing_is_decoded, message):
    with pytest.raises(RequestError, match=message):
        llm.chat(BAD_CHATS[message]) if message in BAD_CHATS else llm.generate(BAD_PROMPTS[message])


@pytest.mark.parametrize(
    ("limit", "value", "message"),
    [
        ("frontend.images.media.MAX_BYTES", 10000, "image 1 has more than 10000 bytes"),
        ("frontend.images.inputs.MAX_PROMPT_PIXELS", 5000, "image 2 takes the prompt past 5000 pixels"),
        ("frontend.images.inputs.MAX_FETCH_SECONDS", 0, "image 1 takes the prompt's downloads past 0 s"),
    ],
)
def test_limits(llm, monkeypatch, limit, value, message):
    monkeypatch.setattr(f"jumar.{limit}", value)
    with pytest.raises(RequestError, match=message):
        llm.chat(asking(URL, URL))


def test_a_truncated_file_is_named(llm):
    with pytest.raises(RequestError, match="image 2 is damaged or incomplete"):
        llm.chat(asking(URL, data_url(saved(IMAGE)[:500])))


def test_a_missing_extra_is_named(llm, monkeypatch):
    monkeypatch.delitem(sys.modules, "jumar.frontend.images.pictures", raising=False)
    monkeypatch.setitem(sys.modules, "PIL", None)
    with pytest.raises(RequestError, match=r"pip install '\.\[images\]'"):
        llm.chat(asking(URL))


@pytest.mark.parametrize(
    "options",
    [
        {"limit_mm_per_prompt": {"image": -1}},
        {"limit_mm_per_prompt": {"images": 1}},
        {"mm_processor_kwargs": {"min_pixels": 9, "max_pixels": 8}},
        {"allowed_media_domains": ["https://example.com"]},
        {"allowed_local_media_path": "/no/such/folder"},
    ],
)
def test_bad_options_are_refused_before_the_weights(folder, monkeypatch, options):
    monkeypatch.setattr("jumar.executor.spec.make_spec", lambda *_: pytest.fail("the model was loaded"))
    with pytest.raises(ConfigError, match=next(iter(options))):
        LLM(folder, **options)
