import os

import pytest
import synthetic
from hypothesis import settings

from tests.support import oracle, tiny
from tests.support.data import SMOLVLM, shared
from volcano_ray import Replica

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
