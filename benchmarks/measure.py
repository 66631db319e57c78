"""Times whole processes, in turns, so that each contender meets the same machine."""

import json
import os
import platform
import statistics
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Mapping, Sequence
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple


class Usage(NamedTuple):
    seconds: float
    peak_bytes: float


def run_python(*arguments: object) -> tuple[Usage, str]:
    """Runs Python to its end, and returns what it used and printed."""
    command = [sys.executable, *map(str, arguments)]
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        started = time.perf_counter()
        process = subprocess.Popen(command, stdout=out, stderr=err)
        _, status, usage = os.wait4(process.pid, 0)
        seconds = time.perf_counter() - started
        process.returncode = os.waitstatus_to_exitcode(status)
        out.seek(0)
        err.seek(0)
        if process.returncode:
            raise RuntimeError(f"{command} failed:\n{err.read()[-2000:]}")
        unit = 1 if sys.platform == "darwin" else 1024
        return Usage(seconds, usage.ru_maxrss * unit), out.read()


def run_packmix(command: str, job: Mapping[str, Any], *options: str) -> Usage:
    """Measures a whole `packmix` process, start-up included."""
    with tempfile.TemporaryDirectory() as folder:
        (file := Path(folder, "job.json")).write_text(json.dumps(job))
        return run_python("-m", "packmix", command, file, *options)[0]


def medians(contenders: Mapping[str, Callable[[], Usage]], repeats: int) -> dict[str, Usage]:
    runs: dict[str, list[Usage]] = {name: [] for name in contenders}
    for _ in range(repeats):
        for name, run in contenders.items():
            runs[name].append(run())
    return {
        name: Usage(*map(statistics.median, zip(*usages, strict=True)))
        for name, usages in runs.items()
    }


def describe_machine() -> str:
    cpu, info = platform.processor(), Path("/proc/cpuinfo")
    if info.exists():
        names = [line for line in info.read_text().splitlines() if line.startswith("model name")]
        cpu = names[0].partition(": ")[2] if names else cpu
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    libraries = ", ".join(f"{n} {version(n)}" for n in ("apache-beam", "pyarrow", "numpy"))
    return (
        f"{cpu}, {os.cpu_count()} cores, {memory / 1e9:.0f} GB; {platform.system()}, "
        f"Python {platform.python_version()}, {libraries}"
    )


def print_table(title: str, header: Sequence[str], rows: Sequence[Sequence[object]]) -> None:
    """Prints Markdown, ready for the docs."""
    print(f"\n## {title}\n")
    for row in [header, ["---"] * len(header), *rows]:
        print("| " + " | ".join(map(str, row)) + " |", flush=True)
