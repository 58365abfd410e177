#!/usr/bin/env python3
"""`volcano-ray build feedback` with the same flags, for `ray job submit`."""

import sys

from volcano_ray.cli import main

if __name__ == "__main__":
    main(["build", "feedback", *sys.argv[1:]])
