#!/usr/bin/env python3
"""`volcano-ray eval qa` with the same flags, for `ray job submit`."""

import sys

from volcano_ray.cli import main

if __name__ == "__main__":
    main(["eval", "qa", *sys.argv[1:]])
