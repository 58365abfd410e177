"""The docs' Python examples, as they are written."""

import re
import shutil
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


def test_the_page_on_extending(head, toy_folder, tmp_path):
    (tmp_path / "photo.jpg").write_bytes(photo(0).data)
    (tmp_path / "shout.py").write_text(*examples("extending.md"))
    shutil.copytree(ROOT / "examples", tmp_path / "examples")
    lines = re.findall(
        "^(?:echo|volcano-ray (?:ask|eval)) .*", (ROOT / "docs/extending.md").read_text(), re.M
    )
    assert len(lines) == 6
    for line in lines:
        small = f" --model {toy_folder} --max-new-tokens 3" * line.startswith("volcano-ray")
        said = head.call("sh", "-c", line + small, cwd=tmp_path)[0]
        assert line.startswith("echo") or ("!!!" if " ask " in line else "accuracy") in said
