"""The project as users install it, run from outside the checkout."""

import re
import site
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support.cluster import STAY_LOCAL, Head, environment, ray_head
from tests.support.data import ROOT, photo
from tests.support.service import messages, served


@pytest.mark.slow
@pytest.mark.parametrize("source", ["wheel", "git"])
def test_an_installed_copy_runs_the_demo_a_job_and_the_server(toy_folder, tmp_path, source):
    """Into a new environment that borrows this one's dependencies, and not its editable copy."""
    pip, python = [sys.executable, "-m", "pip", "--quiet"], tmp_path / "env/bin/python"
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path / "env"], check=True)
    (packages,) = tmp_path.glob("env/lib/*/site-packages")
    wanted = f"git+{ROOT.as_uri()}"
    if source == "wheel":
        subprocess.run([*pip, "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT], check=True)
        (wanted,) = tmp_path.glob("*.whl")
    subprocess.run([*pip, "--python", python, "install", "--no-deps", wanted], check=True)
    (packages / "borrowed.pth").write_text(site.getsitepackages()[0])
    ray = python.with_name("ray")
    ray.write_text(f"#!{python}\nfrom ray.scripts.scripts import main; main()")
    ray.chmod(0o755)
    path = f"{python.parent}:{environment(tmp_path)['PATH']}"
    with ray_head("--num-cpus=2", "--num-gpus=0", PATH=path, cwd=tmp_path) as head:
        where = head.call(python, "-c", "import volcano_ray; print(volcano_ray.__file__)")[0]
        assert where.startswith(str(packages))
        summary = head.summary("demo", "--model", toy_folder, "--max-new-tokens", 3)
        assert "function steps" in Path(summary["out"], "report.html").read_text()
        job = [ROOT / "jobs/eval_pope.py", "--data", "sample", "--model", toy_folder]
        assert "final answers" in head.submit("--", *job, "--max-new-tokens", 3)
        with served(head, "--model", toy_folder, "--replicas", 1) as service:
            reply = service.ask(model="direct", messages=messages(photo(0), "Hi"), max_tokens=2)
            assert reply.usage.completion_tokens == 2


@pytest.mark.parametrize(
    ("hidden", "arguments", "extra", "package"),
    [
        ("fastapi", ["serve"], "serve", "ray[serve]"),
        ("deepspeed", ["train", "--data", "a.json"], "train", "deepspeed"),
        ("skimage", ["demo"], "demo", "scikit-image"),
    ],
)
def test_a_missing_extra_gives_its_command(hidden, arguments, extra, package):
    script = f"import sys; sys.modules[{hidden!r}] = None; from volcano_ray.cli import main; main()"
    with tempfile.TemporaryDirectory() as home:
        alone = Head(Path(home), environment(home) | STAY_LOCAL, None)
        said = alone.call(sys.executable, "-c", script, *arguments, status=2)[1]
    assert re.search(f"needs the `{extra}` extra: pip install .*{re.escape(package)}", said)
