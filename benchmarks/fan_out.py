"""How evenly replicas share a job: the largest share, as a multiple of its due.

    python benchmarks/fan_out.py 300 30000 --replicas 2 3

It joins the running Ray, which needs a CPU for each replica: `ray start --head --num-cpus 3`.
The model is tiny, and the rows are shuffled, with a photo for every ten.
"""

import argparse
import json
import tempfile
from itertools import product
from pathlib import Path

import command_line
import synthetic
from batch_scale import write_photos, write_rows

if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("counts", type=int, nargs="+")
    parser.add_argument("--replicas", type=int, nargs="+", default=[2, 3])
    parser.add_argument("--shards", type=int, default=1)
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        model, photos = synthetic.save_toy(Path(scratch, "model")), Path(scratch, "photos")
        write_photos(photos, max(arguments.counts) // 10)
        for number, (count, replicas) in enumerate(product(arguments.counts, arguments.replicas)):
            write_rows(rows := Path(scratch, f"rows-{number}"), count, arguments.shards)
            summary = command_line.summary(
                *("run", rows, "--images", photos, "--out", Path(scratch, f"out-{number}")),
                *("--model", model, "--max-new-tokens", 2, "--threads", 1, "--replicas", replicas),
            )
            shares, seconds = summary["rows_by_replica"], summary["timings"]["answering_seconds"]
            figures = {"rows_by_replica": shares, "of_its_due": max(shares) * replicas / count}
            print(json.dumps(figures | {"answering_seconds": seconds}), flush=True)
