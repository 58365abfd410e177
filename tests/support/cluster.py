"""Real Ray heads and real command lines, kept on loopback and out of the user's home."""

import json
import os
import secrets
import signal
import socket
import subprocess
import sys
import tempfile
import time
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
from huggingface_hub import constants

from tests.support.data import ROOT

STAY_LOCAL = {
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_USAGE_STATS_ENABLED": "0",
    "RAY_USAGE_STATS_REPORT_URL": "disabled",
    "RAY_GRAFANA_HOST": "DISABLED",
    "GLOO_SOCKET_IFNAME": "lo",
}


def environment(home):
    """With the virtual environment active, as the README has it."""
    return {name: value for name, value in os.environ.items() if not name.startswith("RAY_")} | {
        "HOME": str(home),
        "RAY_TMPDIR": str(home),
        "HF_HOME": constants.HF_HOME,
        "HF_HUB_OFFLINE": "1",
        "PATH": f"{Path(sys.executable).parent}{os.pathsep}{os.environ['PATH']}",
    }


def free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


def wait_until(condition, what, seconds=400):  # beside another cluster, a replica takes minutes
    deadline = time.monotonic() + seconds
    while not (found := condition()):
        assert time.monotonic() < deadline, f"gave up waiting for {what}"
        time.sleep(0.05)
    return found


class Head:
    def __init__(self, home, variables, dashboard, address=None):
        self.home, self.variables, self.dashboard = home, variables, dashboard
        self.address, self.process, self.cwd = address, None, ROOT

    @contextmanager
    def node(self, *command, cwd=ROOT):
        with tempfile.NamedTemporaryFile("w", dir=self.home) as log:
            process = subprocess.Popen(command, env=self.variables, cwd=cwd, stdout=log, stderr=log)
            try:
                said = Path(log.name).read_text
                wait_until(lambda: "--block" in said() or process.poll(), "Ray")
                assert process.poll() is None, said()
                yield process
            finally:
                process.terminate()
                process.wait(60)

    def worker_node(self, cpus, cwd=ROOT):
        return self.node(
            sys.executable, ROOT / "tests/support/node.py", self.address, str(cpus), cwd=cwd
        )

    def start(self, *command, cwd=None, **variables):
        options = {"stdout": subprocess.PIPE, "stderr": subprocess.PIPE, "text": True}
        # Tests that run in the background would pass on their deafness to Ctrl-C.
        options["preexec_fn"] = lambda: signal.signal(signal.SIGINT, signal.SIG_DFL)
        return subprocess.Popen(
            list(map(str, command)), env=self.variables | variables, cwd=cwd or self.cwd, **options
        )

    def call(self, *command, status=0, **options):
        """Gives standard output and standard error."""
        with self.start(*command, **options) as process:
            try:
                out, err = process.communicate(timeout=900)
            finally:
                process.kill()
        assert process.returncode == status, out + err
        return out, err

    def summary(self, *arguments, **options):
        return json.loads(self.call("volcano-ray", *arguments, "--json", **options)[0])

    def submit(self, *arguments, **options):
        return self.call(
            "ray", "job", "submit", "--address", self.dashboard, *arguments, **options
        )[0]


@contextmanager
def ray_head(*options, port=None, cwd=ROOT, **more_variables):
    with tempfile.TemporaryDirectory(
        dir="/tmp", ignore_cleanup_errors=True
    ) as folder:  # short, for Ray's socket paths
        home, gcs, port = Path(folder), port or free_port(), free_port()
        (home / "ray_bootstrap_config.yaml").write_text("{}")
        variables = environment(home) | STAY_LOCAL | {"RAY_AUTH_TOKEN": secrets.token_hex(16)}
        variables |= {"RAY_GRACEFUL_SHUTDOWN_DRAIN_TIMEOUT_S": "0", "PYTHONUNBUFFERED": "1"}
        head = Head(
            home, variables | more_variables, f"http://127.0.0.1:{port}", f"127.0.0.1:{gcs}"
        )
        head.cwd = cwd
        ports = [
            f"--port={gcs}",
            f"--dashboard-port={port}",
            f"--ray-client-server-port={free_port()}",
        ]
        ports += [f"--dashboard-agent-listen-port={free_port()}"]
        ports += ["--min-worker-port=0", "--max-worker-port=0"]
        with head.node(
            "ray", "start", "--head", "--block", *ports, *options, cwd=cwd
        ) as head.process:
            yield head


def processes_named(part, *parents):
    found = []
    for child in (c for p in parents for c in psutil.Process(p.pid).children(recursive=True)):
        with suppress(psutil.Error, IndexError):
            found += [child] if part in child.cmdline()[0] else []
    return found


def lines_of(file):
    return [json.loads(line) for line in Path(file).read_text().split("\n") if line]


def answers_in(folder):
    return lines_of(Path(folder) / "answers.jsonl")
