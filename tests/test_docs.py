"""The docs' Python examples, as they are written."""

import re
import sys

import pytest

from tests.support.cluster import ray_head
from tests.support.data import ROOT, photo

pytestmark = pytest.mark.slow


def examples(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


@pytest.fixture(scope="module")
def head():
    with ray_head("--num-cpus=2", "--num-gpus=0") as running:
        yield running


@pytest.mark.parametrize(("index", "printed"), [(0, "'initial'"), (1, " "), (2, "'error': None")])
def test_the_python_api(head, tmp_path, index, printed):
    (tmp_path / "photo.jpg").write_bytes(photo(0).data)
    example = examples("commands.md")[index]
    assert printed in head.call(sys.executable, "-c", example, cwd=tmp_path)[0]
