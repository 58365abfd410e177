"""The commands with no cluster, and with none of the settings that keep Ray local."""

import json
import re
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest

from tests.support.cluster import Head, answers_in, environment
from tests.support.data import photo
from tests.support.engines import to_rounding

# Loaded by every Python process. It notes, and blocks, each use of an address that is not local.
WATCH = """
import os, sys

def note(line):
    with open(os.environ["WATCH_LOG"], "a") as log:
        log.write(line + "\\n")

def watch(event, arguments):
    if event in ("socket.connect", "socket.sendto", "socket.getaddrinfo"):
        address = arguments if event == "socket.getaddrinfo" else arguments[1]
        if isinstance(address, tuple) and address[0] not in ("127.0.0.1", "::1", "localhost", None):
            note(f"outside {address[0]}")
            raise OSError("blocked")
    elif event == "import" and arguments[0] == "torch":
        note(f"torch at home in {os.path.expanduser('~')}")

sys.addaudithook(watch)
"""
LOOPBACK_UP = (
    "import fcntl, os, socket, struct, sys\n"
    "fcntl.ioctl(socket.socket(), 0x8914, struct.pack('16sH22x', b'lo', 0x49))  # SIOCSIFFLAGS\n"
    "os.execvp(sys.argv[1], sys.argv[1:])"
)
UNSHARE = ["unshare", "--map-root-user", "--net"]


@pytest.fixture
def alone():
    with tempfile.TemporaryDirectory(dir="/tmp", ignore_cleanup_errors=True) as home:
        yield Head(Path(home), environment(home), None)


@pytest.mark.slow
def test_the_demo_stays_on_this_machine(alone, smolvlm, tmp_path):
    if not shutil.which("unshare") or subprocess.run([*UNSHARE, "true"]).returncode:
        pytest.skip("needs a network namespace, so that a regression could reach nothing")
    (tmp_path / "sitecustomize.py").write_text(WATCH)
    (alone.home / "ray").mkdir()
    (alone.home / "ray/ray_current_cluster").write_text("127.0.0.1:6379")  # of a head that died
    command = [*UNSHARE, sys.executable, "-c", LOOPBACK_UP, "volcano-ray", "demo"]
    out, err = alone.call(*command, PYTHONPATH=str(tmp_path), WATCH_LOG=str(tmp_path / "log"))
    assert set((tmp_path / "log").read_text().splitlines()) == {f"torch at home in {alone.home}"}
    assert {path.name for path in alone.home.iterdir()} <= {"ray", "volcano-ray", ".cache"}
    assert re.search(r"initial .*\[\w+\?\].*\nunsupported +\w", out, re.DOTALL)
    clean, direct, rvd, anchor = map(int, re.findall(r"(\d+)%", re.search("accuracy .*", out)[0]))
    assert min(clean, anchor) >= rvd > direct
    assert len(answers_in(re.search("Run folder: (.*)", err)[1])) == 41


def test_ask_prints_its_trace_and_says_which_mode_it_chose(alone, toy, toy_folder, tmp_path):
    history = [{"role": "user", "content": "Hi"}, {"role": "assistant", "content": "A dog"}]
    (tmp_path / "history.json").write_text(json.dumps(history))
    (tmp_path / "a.png").write_bytes(photo(0).data)
    options = [
        "--model",
        toy_folder,
        "--dtype",
        "float32",
        "--max-new-tokens",
        4,
        "--history",
        "history.json",
    ]
    command = [
        sys.executable,
        "-X",
        "importtime",
        "-m",
        "volcano_ray",
        "ask",
        "a.png",
        "Why?",
        *options,
    ]
    out, err = alone.call(*command, "--json", cwd=tmp_path)
    expected = toy.ask(photo(0), "Why?", history=history, max_new_tokens=4)
    assert json.loads(out) == {
        "answer": expected.text,
        "trace": to_rounding(expected.trace),
        "model": str(toy_folder),
    }
    assert "Mode: anchor" in err
    assert set(re.findall(r"\| +(ray|torch)$", err, re.MULTILINE)) == {"torch"}


@pytest.mark.parametrize(
    ("arguments", "cause"),
    [
        (["ask", "nowhere.jpg", "Why?"], "image not found: nowhere.jpg"),
        (["run", "nowhere.csv"], "nowhere.csv does not exist"),
        (["eval", "pope", "--data", "sample", "--alpha", "3"], "--alpha must be between 0 and 1"),
        (["eval", "pope", "--data", "sample", "--kv-memory", "lots"], "such as 4GB"),
    ],
)
def test_wrong_input_exits_with_2(alone, arguments, cause):
    assert cause in alone.call("volcano-ray", *arguments, status=2)[1]


def test_a_dashboard_address_is_explained(alone):
    said = alone.call("volcano-ray", "demo", status=2, RAY_ADDRESS="http://127.0.0.1:8265")[1]
    assert "ray job submit" in said


def test_help_imports_nothing_heavy(alone):
    out, err = alone.call(sys.executable, "-X", "importtime", "-m", "volcano_ray", "--help")
    assert "demo" in out
    imported = set(re.findall(r"\| +(\w+)$", err, re.MULTILINE))
    assert imported & {"typer", "ray", "torch", "transformers", "pyarrow", "numpy"} == {"typer"}
