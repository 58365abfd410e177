import json
import os
import re
import shutil
from functools import cache

import pytest
import synthetic
from hypothesis import settings
from pyarrow import fs
from safetensors.torch import load_file, save_file

from tests.support import families, oracle, tiny
from tests.support.data import SMOLVLM, shared
from volcano_ray import Replica
from volcano_ray.core import storage

settings.register_profile("seeded", derandomize=True, deadline=None, database=None)
settings.load_profile("seeded")
os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")


@pytest.fixture(scope="session")
def llava_folder(tmp_path_factory):
    """A random LLaVA with the real tokenizer and all 576 image positions."""
    return tiny.save_llava(tmp_path_factory.mktemp("llava"), shared("llava_meta/llava-1.5-7b-hf"))


@pytest.fixture(scope="session")
def llava_oracle(llava_folder):
    return oracle.LlavaOracle(llava_folder)


@pytest.fixture(scope="session")
def llava(llava_folder):
    return Replica(llava_folder, dtype="float32", device="cpu")


@pytest.fixture(scope="session")
def family_folder(tmp_path_factory):
    """Gives the tiny checkpoint of any of `support.families`."""
    return cache(lambda name: families.save(name, tmp_path_factory.mktemp(name)))


@pytest.fixture(scope="session")
def smolvlm():
    return Replica(SMOLVLM, dtype="float32", device="cpu")


@pytest.fixture(scope="session")
def smolvlm_oracle(smolvlm):
    return oracle.SmolVlmOracle(SMOLVLM)


@pytest.fixture(scope="session")
def toy_folder(tmp_path_factory):
    """A random LLaVA that needs no test data, and is quick enough for thousands of rows."""
    return synthetic.save_toy(tmp_path_factory.mktemp("toy"))


@pytest.fixture(scope="session")
def toy(toy_folder):
    return Replica(toy_folder, dtype="float32", device="cpu")


@pytest.fixture(scope="session")
def hostile_folder(toy_folder, tmp_path_factory):
    """The toy, with scripts for words and no wish to stop."""
    folder = shutil.copytree(toy_folder, tmp_path_factory.mktemp("hostile") / "model")
    spec = json.loads((folder / "tokenizer.json").read_text())
    spec["model"]["vocab"] = {
        re.sub(r"^▁w(\d+)$", r"▁<script>ran=\1</script>", word): id
        for word, id in spec["model"]["vocab"].items()
    }
    pattern = spec["pre_tokenizer"]["pretokenizers"][1]["pattern"]
    pattern["Regex"] = rf"▁<script>ran=\d+</script>|{pattern['Regex']}"
    (folder / "tokenizer.json").write_text(json.dumps(spec))
    weights = load_file(folder / "model.safetensors")
    next(each for name, each in weights.items() if "lm_head" in name)[:3] = 0
    save_file(weights, folder / "model.safetensors")
    return folder


@pytest.fixture(scope="session")
def hostile(hostile_folder):
    return Replica(hostile_folder, dtype="float32", device="cpu")


@pytest.fixture
def s3(monkeypatch):
    """A local server with a bucket. Processes started from here find it by their environment."""
    from moto.server import ThreadedMotoServer

    server = ThreadedMotoServer("127.0.0.1", 0, verbose=False)
    server.start()
    endpoint = "http://{}:{}".format(*server.get_host_and_port())
    for name, value in {
        "AWS_ACCESS_KEY_ID": "test",
        "AWS_SECRET_ACCESS_KEY": "test",
        "AWS_ENDPOINT_URL": endpoint,
        "AWS_DEFAULT_REGION": "us-east-1",
        "AWS_EC2_METADATA_DISABLED": "true",
    }.items():
        monkeypatch.setenv(name, value)
    filesystem = fs.S3FileSystem(
        access_key="test", secret_key="test", endpoint_override=endpoint, allow_bucket_creation=True
    )
    filesystem.create_dir("bucket")
    yield filesystem
    storage._bucket.cache_clear()
    server.stop()
