"""How a process that kept its model to the end leaves."""

import subprocess
import sys

from tests.support.data import ROOT

SCRIPT = """
import atexit, sys
from volcano_ray import ModelSettings
from volcano_ray.replica import load_long_lived

atexit.register(lambda: print("last words", file=sys.stderr))
replica = load_long_lived(ModelSettings(model=sys.argv[1], device="cpu"))
sys.exit(3)
"""


def test_it_reports_no_leaks_and_keeps_its_messages_and_status(toy_folder):
    command = [sys.executable, "-c", SCRIPT, toy_folder]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert (done.returncode, done.stderr) == (3, "last words\n")
