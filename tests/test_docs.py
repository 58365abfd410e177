"""The docs' Python examples, as they are written."""

import re
import shutil
import sys

import pytest

from tests.support.cluster import ray_head
from tests.support.data import ROOT, photo
from tests.support.scoring import write

pytestmark = pytest.mark.slow


def examples(page):
    return re.findall(r"```python\n(.*?)```", (ROOT / "docs" / page).read_text(), re.DOTALL)


@pytest.fixture(scope="module")
def head():
    with ray_head("--num-cpus=2", "--num-gpus=0") as running:
        yield running


@pytest.mark.parametrize(("index", "printed"), [(0, "'initial'"), (2, "'error': None")])
def test_the_python_api(head, tmp_path, index, printed):
    (tmp_path / "photo.jpg").write_bytes(photo(0).data)
    example = examples("commands.md")[index]
    assert printed in head.call(sys.executable, "-c", example, cwd=tmp_path)[0]


def test_the_streaming_example_prints_the_whole_answer(tmp_path, monkeypatch, capsys):
    (tmp_path / "photo.jpg").write_bytes(photo(0).data)
    monkeypatch.chdir(tmp_path)
    exec(examples("commands.md")[1], names := {})
    whole = names["Replica"]().ask("photo.jpg", "Describe it.", mode="direct", max_new_tokens=40)
    assert capsys.readouterr().out.strip() == whole.text != ""


def test_adding_a_task(head, tmp_path):
    package = shutil.copytree(ROOT / "volcano_ray", tmp_path / "volcano_ray")
    (package / "tasks/counting.py").write_text(*examples("benchmarks.md"))
    rows = [{"id": n, "image": "a.png", "question": f"How many {n}?", "count": 2} for n in range(4)]
    write(tmp_path / "counting.jsonl", rows)
    write(tmp_path / "said.jsonl", [{"id": n, "answer": f"{n}."} for n in range(4)])
    command = [sys.executable, "-m", "volcano_ray", "score", "counting", "--data", ".", "--json"]
    assert '"accuracy": 0.25' in head.call(*command, "--answers", "said.jsonl", cwd=tmp_path)[0]
