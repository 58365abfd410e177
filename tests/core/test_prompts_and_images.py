import asyncio
import io
import struct
import zlib

import numpy as np
import PIL.Image
import pytest
import torch

from tests.support.data import chat, encoded, photo
from tests.support.engines import complete
from tests.support.oracle import VICUNA, padded_pixels
from tests.support.servers import Handler, serving
from volcano_ray import Image, Replica
from volcano_ray.core.chat import Request, Sampling
from volcano_ray.core.errors import SampleError
from volcano_ray.core.images import decode, load_image

RED, BLUE, WHITE = (255, 0, 0), (0, 0, 255), (255, 255, 255)


def prompt(replica, asked):
    return asyncio.run(replica.generator.prompt(asked))


def pixels(replica, data):
    ((_, tile),) = prompt(replica, chat(Image(data), "?")).tiles
    return tile.pixels


def halves(size=(40, 20), left=RED, right=BLUE, mode="RGB"):
    picture = PIL.Image.new(mode, size, right)
    picture.paste(left, (0, 0, size[0] // 2, size[1]))
    return picture


def rotated():
    exif = PIL.Image.Exif()
    exif[0x0112] = 6  # to be shown turned a quarter clockwise
    return encoded(halves().transpose(PIL.Image.Transpose.ROTATE_90), "JPEG", exif=exif, quality=98)


def sixteen_bits(kind):
    return encoded(
        PIL.Image.fromarray(np.tile(np.repeat(np.uint16([16448, 49344]), 20), (20, 1))), kind
    )


SAVED = {
    "greyscale": (encoded(halves(left=64, right=192, mode="L")), (64,) * 3, (192,) * 3),
    "palette": (encoded(halves().quantize(4)), RED, BLUE),
    "rgba": (encoded(halves(left=(*RED, 255), right=(0, 0, 0, 0), mode="RGBA")), RED, WHITE),
    "transparent colour": (encoded(halves(), transparency=BLUE), RED, WHITE),
    "cmyk": (encoded(halves().convert("CMYK"), "JPEG", quality=98), RED, BLUE),
    "16-bit png": (sixteen_bits("PNG"), (64,) * 3, (192,) * 3),
    "16-bit tiff": (sixteen_bits("TIFF"), (64,) * 3, (192,) * 3),
    "exif": (rotated(), RED, BLUE),
    "webp": (encoded(halves(), "WEBP", lossless=True), RED, BLUE),
    "animated gif": (
        encoded(halves(), "GIF", save_all=True, append_images=[halves(left=WHITE)]),
        RED,
        BLUE,
    ),
}


@pytest.mark.parametrize("kind", SAVED)
def test_an_image_arrives_as_a_person_sees_it(llava, kind):
    data, left, right = SAVED[kind]
    expected = padded_pixels(halves(left=left, right=right)).numpy()
    for column in (40, 296):
        assert pixels(llava, data)[:, 168, column] == pytest.approx(
            expected[:, 168, column], abs=0.08
        )
    assert (
        decode(load_image(PIL.Image.open(io.BytesIO(data)))).tobytes()
        == decode(Image(data)).tobytes()
    )


@pytest.mark.parametrize("size", [(499, 1), (1, 499), (3, 3), (1, 1), (5, 3)])
def test_odd_sizes(llava, smolvlm, size):
    picture = halves(size)
    np.testing.assert_allclose(pixels(llava, encoded(picture)), padded_pixels(picture), atol=1e-5)
    assert pixels(smolvlm, encoded(picture))[:, 256, -1] == pytest.approx([-1, -1, 1], abs=0.15)


def test_the_edge_of_a_wide_picture_reaches_the_model_unless_cropped(llava, llava_folder):
    picture = PIL.Image.new("RGB", (640, 200), BLUE)
    blank = encoded(picture)
    picture.paste(RED, (0, 80, 30, 120))
    assert np.abs(pixels(llava, encoded(picture)) - pixels(llava, blank))[0, 168, 5] > 3
    cropping = Replica(llava_folder, aspect="crop", device="cpu")
    assert np.array_equal(pixels(cropping, encoded(picture)), pixels(cropping, blank))
    assert pixels(cropping, encoded(halves((60_000, 1)))).shape == (3, 336, 336)


def huge_png():
    data = bytearray(encoded(PIL.Image.new("1", (1, 1))))
    data[16:24] = struct.pack(">II", 13_000, 13_000)
    data[29:33] = struct.pack(">I", zlib.crc32(data[12:29]))
    return bytes(data)


@pytest.mark.filterwarnings("ignore::PIL.Image.DecompressionBombWarning")
@pytest.mark.parametrize(
    ("data", "cause"),
    [
        (b"", "not an image"),
        (encoded(halves((900, 900)), "JPEG")[:-900], "truncated"),
        (huge_png(), "13000x13000 is over"),
    ],
    ids=["empty", "truncated", "huge"],
)
def test_a_bad_image_is_named(data, cause):
    with pytest.raises(SampleError, match=f"cannot decode image x.jpg: .*{cause}"):
        decode(Image(data, "x.jpg"))


def test_images_by_url(tmp_path):
    class Photos(Handler):
        def do_GET(self):
            self.reply(200, photo(0).data) if self.path == "/a.png" else self.reply(404)

    (tmp_path / "a.png").write_bytes(photo(0).data)
    with serving(Photos) as server:
        assert (
            load_image(f"{server.url}/a.png") == load_image(f"file://{tmp_path}/a.png") == photo(0)
        )
        with pytest.raises(SampleError, match=r"b\.png: HTTP Error 404"):
            load_image(f"{server.url}/b.png")


def test_typed_control_tokens_stay_text(smolvlm, smolvlm_oracle):
    tokenizer = smolvlm_oracle.processor.tokenizer
    typed = " ".join(tokenizer.get_added_vocab())
    controls = set(tokenizer.get_added_vocab().values())
    keys = prompt(smolvlm, chat(None, typed, typed, typed, system=typed)).keys
    assert [key for key in keys if key in controls] == [1, 49279, 49279, 49279, 49279]
    assert tokenizer.decode(keys).count(typed) == 4


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        ("llava_v1", "{} USER: Hi ASSISTANT: Yes</s>USER: Why? ASSISTANT:"),
        ("llava_v0", "{}###Human: Hi###Assistant: Yes###Human: Why?###Assistant:"),
    ],
)
def test_the_templates_of_the_authors_scripts(llava_folder, llava_oracle, template, expected):
    replica = Replica(llava_folder, template=template, device="cpu")
    first, *later = expected.format(VICUNA.replace("user", "human")).split("</s>")
    ids = [1, *llava_oracle.pieces.encode(first)]
    ids += [id for text in later for id in (2, *llava_oracle.unmarked.encode(text))]
    assert list(prompt(replica, chat(None, "Hi", "Yes", "Why?")).keys) == ids


def test_the_oldest_template_stops_at_its_separator(llava_folder, llava_oracle):
    script = iter(llava_oracle.pieces.encode("Yes.###Human: and then some more"))

    def recite(logits, _):
        return logits[0].index_fill(1, torch.tensor([next(script)]), 1e9), None

    engine = Replica(llava_folder, template="llava_v0", device="cpu").generator
    (done,) = complete(engine, Request((chat(None, "Hi"),), Sampling(max_new_tokens=9), recite))
    assert (done.text, done.finish) == ("Yes.", "stop")
