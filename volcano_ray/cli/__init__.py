"""The `volcano-ray` command: argument parsing and printing only."""

import gc
import os
import sys
import warnings
from collections.abc import Sequence

from volcano_ray.cli.commands import app
from volcano_ray.cli.printing import complain
from volcano_ray.core.errors import InputError, VolcanoError


def main(arguments: Sequence[str] | None = None) -> None:
    """Exits with 0 when done, 1 on failed rows or a fault, and 2 on wrong usage or input."""
    gc.set_threshold(50_000)  # at 700, it walks a large input's rows again and again
    os.environ.setdefault("TRANSFORMERS_VERBOSITY", "error")
    warnings.filterwarnings("ignore", ".*decompression bomb")  # images.py has the limit
    try:
        app(args=arguments, prog_name="volcano-ray")
    except VolcanoError as error:
        complain(str(error))
        sys.exit(2 if isinstance(error, InputError) else 1)
