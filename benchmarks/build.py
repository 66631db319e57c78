"""Whole builds, against peers and across shapes of data: `python -m benchmarks.build`."""

import argparse
import shutil
from collections.abc import Callable
from pathlib import Path
from typing import Any

from .measure import Usage, describe_machine, medians, print_table, run_packmix, run_python
from .workload import reference

Job = dict[str, Any]


def building(job: Job, scheme: str = "uniform") -> Callable[[], Usage]:
    def run() -> Usage:
        shutil.rmtree(job["output"], ignore_errors=True)
        return run_packmix("build", job, "--set", f"pack.0.scheme={scheme}")

    return run


def peer(name: str, job: Job) -> Callable[[], Usage]:
    def run() -> Usage:
        usage, printed = run_python("-m", "benchmarks.build_peers", name, job["input"])
        # A scan is a yardstick and not a program, so its start-up is left out.
        return usage._replace(seconds=float(printed)) if name == "scan" else usage

    return run


def _figures(usage: Usage) -> list[str]:
    return [f"{usage.seconds:.2f}", f"{usage.peak_bytes / 1e9:.2f}"]


def against_peers(folder: Path, rows: int, repeats: int) -> None:
    vector, scalar = reference(folder, "vector", rows), reference(folder, "scalar", rows)
    small_rows = rows // 20
    found = medians(
        {
            "pyarrow scan, one thread": peer("scan", vector),
            "faiss SQ4 script": peer("faiss_script", vector),
            "build, vector, uniform": building(vector),
            "build, vector, pca": building(vector, "pca"),
            "build, scalar, uniform": building(scalar),
            "build, scalar, quantile": building(scalar, "quantile"),
            f"ApproximateQuantiles pipeline, {small_rows:,} rows": peer(
                "approximate_quantiles", reference(folder, "scalar", small_rows)
            ),
        },
        repeats,
    )
    header = ["Process", "Seconds", "Peak GB"]
    print_table(f"Builds of {rows:,} rows", header, [[n, *_figures(u)] for n, u in found.items()])
    scan, faiss, uniform, pca, scalars, quantile, beam = found.values()
    ratios = {
        "Build time over scan time": uniform.seconds / scan.seconds,
        "faiss script's time over the build's": faiss.seconds / uniform.seconds,
        "Build's memory over the faiss script's": uniform.peak_bytes / faiss.peak_bytes,
        "Values a second over ApproximateQuantiles'": 20 * beam.seconds / scalars.seconds,
        "quantile time over uniform": quantile.seconds / scalars.seconds,
        "pca time over uniform": pca.seconds / uniform.seconds,
    }
    print_table("Ratios", ["Measure", "Ratio"], [[n, f"{r:.2f}"] for n, r in ratios.items()])


def across_shapes(folder: Path, rows: int, repeats: int) -> None:
    """Every shape but the second holds about as many bytes as the reference."""
    shapes = {
        "reference": reference(folder, "vector", rows),
        "ten times the rows": reference(folder, "vector", 10 * rows),
        "768-wide vectors": reference(folder, "vector", rows // 6, width=768),
        "2,000 scalar columns": reference(folder, "scalar", rows * 128 // 2000, width=2000),
        "2,000 sources": reference(folder, "vector", rows, sources=2000),
        "100 kB of audio a row": reference(folder, "vector", rows // 200, audio_bytes=100_000),
    }
    table, base = [], None
    for name, job in shapes.items():
        scan, build = medians({"scan": peer("scan", job), "build": building(job)}, repeats).values()
        base = base or build
        size = sum(file.stat().st_size for file in Path(job["input"]).rglob("*.parquet"))
        ratios = [f"{build.seconds / each.seconds:.2f}" for each in (scan, base)]
        table.append([name, f"{size / 1e9:.1f}", *_figures(build), *ratios])
        shutil.rmtree(job["output"])
    header = ["Shape", "Input GB", "Seconds", "Peak GB", "Over its scan", "Over the reference"]
    print_table("Other shapes", header, table)


def many_files(folder: Path, rows: int, repeats: int) -> None:
    job = reference(folder, "vector", rows // 20, sources=2000, files_per_source=5)
    found = medians(
        {
            "plan": lambda: run_packmix("plan", job),
            "build": building(job),
            "build again, unchanged": lambda: run_packmix("build", job),
        },
        repeats,
    )
    files = sum(1 for _ in Path(job["input"]).rglob("*.parquet"))
    table = [[name, *_figures(usage)] for name, usage in found.items()]
    print_table(f"2,000 sources in {files:,} files", ["Command", "Seconds", "Peak GB"], table)


PARTS = {"peers": against_peers, "shapes": across_shapes, "files": many_files}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--folder", type=Path, default=Path("out/benchmarks"))
    parser.add_argument("--quick", action="store_true", help="a small run, to check the script")
    parser.add_argument("--repeats", type=int, default=3)
    parser.add_argument("--only", choices=PARTS)
    options = parser.parse_args()
    print(describe_machine())
    rows, repeats = (40_000, 1) if options.quick else (2_000_000, options.repeats)
    for name, part in PARTS.items():
        if options.only in (None, name):
            part(options.folder.resolve(), rows, repeats)


if __name__ == "__main__":
    main()
