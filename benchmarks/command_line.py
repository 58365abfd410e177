"""The command, as the benchmarks call it."""

import json
import subprocess
import sys
from typing import Any


def command(*arguments: object) -> list[str]:
    return [sys.executable, "-m", "volcano_ray", *map(str, arguments)]


def summary(*arguments: object) -> dict[str, Any]:
    return json.loads(subprocess.check_output(command(*arguments, "--json")))
