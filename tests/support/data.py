import gzip
import io
import json
import os
from pathlib import Path

import numpy as np
import PIL.Image
import pytest

from volcano_ray import Conversation, Image, Turn

ROOT = Path(__file__).resolve().parents[2]
SMOLVLM = "HuggingFaceTB/SmolVLM-256M-Instruct"


def lacking(what):
    (pytest.fail if os.environ.get("CI") else pytest.skip)(f"needs {what}")


def shared(name):
    path = ROOT.parent / "shared" / "data" / name
    if not path.exists():
        lacking(f"../shared/data/{name}")
    return path


def unpacked(name):
    return json.loads(gzip.decompress(shared(name).read_bytes()))


def case(name):
    return shared("../cases").resolve() / name


def encoded(picture, kind="PNG", **options):
    buffer = io.BytesIO()
    picture.save(buffer, kind, **options)
    return buffer.getvalue()


def photo(seed, size=(64, 48)):
    coarse = np.random.default_rng(seed).integers(0, 256, (6, 8, 3), dtype=np.uint8)
    return Image(encoded(PIL.Image.fromarray(coarse).resize(size)))


def chat(images, *texts, system=None):
    """The texts alternate between user and assistant, and the first has the images."""
    images = (images,) if isinstance(images, Image) else tuple(images or ())
    roles = ("user", "assistant")
    turns = (Turn(roles[i % 2], text, () if i else images) for i, text in enumerate(texts))
    return Conversation(tuple(turns), system)
