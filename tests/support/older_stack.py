"""An environment like our H100's: Python 3.12 and older libraries, with no Ray."""

import hashlib
import os
import shutil
import subprocess
from pathlib import Path

from filelock import FileLock

from tests.support.data import lacking

VERSION = "3.12"
PACKAGES = ["torch==2.11.*", "transformers==5.17.*", "triton==3.6.*", "huggingface-hub==1.*"]
PACKAGES += ["numba", "pillow", "psutil", "pytest", "safetensors==0.8.*", "torchvision"]
# Triton 3.6's interpreter calls int() on arrays, which later NumPy refuses. Its compiler does not.
INTERPRETER_S_NUMPY = "numpy==2.3.*"


def older_python():
    """Built on first use, which downloads about 3 GB, and kept in the user's cache folder."""
    cache = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache", "volcano-ray")
    digest = hashlib.sha256(repr([PACKAGES, INTERPRETER_S_NUMPY]).encode()).hexdigest()
    folder = cache / f"python{VERSION}-{digest[:8]}"
    python, built = folder / "bin/python", folder / "built"
    cache.mkdir(parents=True, exist_ok=True)
    with FileLock(f"{folder}.lock"):
        if not (built.exists() and python.exists()):
            subprocess.run([_find_python(), "-m", "venv", "--clear", folder], check=True)
            pip = [python, "-I", "-m", "pip", "--quiet"]
            subprocess.run([*pip, "install", *PACKAGES], check=True)
            subprocess.run([*pip, "uninstall", "--yes", "pydantic"], check=True)  # typer brings it
            apart = ["--target", numpy_for_interpreter(python)]
            subprocess.run([*pip, "install", *apart, INTERPRETER_S_NUMPY], check=True)
            built.touch()
    return python


def numpy_for_interpreter(python):
    """A folder for PYTHONPATH."""
    return python.parents[1] / "interpreter"


def _find_python():
    name = f"python{VERSION}"
    where = [name, "-c", "import ensurepip, sys; print(sys.executable)"]
    # pyenv's shim is on the path even for a version that is not selected, and then fails.
    variables = os.environ | {"PYENV_VERSION": VERSION}
    for command in (where, ["pyenv", "exec", *where], ["uv", "python", "find", VERSION]):
        if shutil.which(command[0]):
            found = subprocess.run(command, env=variables, capture_output=True, text=True)
            if found.returncode == 0:
                return found.stdout.strip()
    lacking(f"Python {VERSION}, which `uv python install {VERSION}` gets")
