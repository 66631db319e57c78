"""Repeats one local build, to catch rare failures: `python -m benchmarks.stress`."""

import argparse
import json
import shutil
from pathlib import Path

from .measure import run_packmix
from .workload import reference


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("out/benchmarks"))
    parser.add_argument("--runs", type=int, default=50)
    options, beam_args = parser.parse_known_args()
    job = reference(options.folder.resolve(), "vector", 400_000) | {"shards": {"bytes": "4MB"}}
    results = set()
    for _ in range(options.runs):
        shutil.rmtree(job["output"], ignore_errors=True)
        run_packmix("build", job, *beam_args)
        metadata = json.loads(Path(job["output"], "metadata.json").read_text())
        results.add(tuple(shard["sha256"] for shard in metadata["splits"]["train"]["shards"]))
    print(f"{options.runs} builds finished, with {len(results)} distinct set(s) of shard bytes")
    raise SystemExit(len(results) != 1)


if __name__ == "__main__":
    main()
