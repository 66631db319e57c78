"""Sets up Beam's local engine, FnApiRunner, to use every core and no network."""

import logging
import os
import re
import shlex
import sys
import threading
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from apache_beam.options.pipeline_options import DirectOptions, PipelineOptions, TestOptions
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from apache_beam.transforms.environments import SubprocessSDKEnvironment

from packmix.kernels.dispatch import usable_cores
from packmix.planning.workers import WorkerMonitor, is_reported
from packmix.schemas.errors import JobError, suggest
from packmix.transforms.memory import release_spare_memory

from .logs import hiding_logs
from .process import can_use_worker_processes, tuned_for_local_workers

# `DirectRunner` itself would first try to download another runner.
_LOCAL_RUNNER = re.compile(r"(.*\.)?(direct|fnapi|switchingdirect)(runner)?", re.IGNORECASE)

# The engine deals bundles to its workers by one counter for the whole process.
_ONE_PIPELINE_AT_A_TIME = threading.Lock()


class LocalOptions(PipelineOptions):  # type: ignore[misc]
    """Keeps its views. Beam asks for hundreds, and would build a parser for each."""

    def view_as(self, cls: type) -> Any:
        views = self.__dict__.setdefault("_views", {})
        if cls not in views:
            views[cls] = super().view_as(cls)
        return views[cls]


def is_local_runner(name: str | None) -> bool:
    return not name or _LOCAL_RUNNER.fullmatch(name) is not None


def local_options(arguments: Sequence[str]) -> LocalOptions:
    options = LocalOptions(list(arguments))
    if arguments:
        # Beam would warn about the very options that the check refuses.
        _check_arguments(arguments, LocalOptions([]).get_all_options())
        if options.view_as(TestOptions).dry_run:
            raise JobError("--dry_run is for Dataflow; `packmix plan` previews a local build")
    direct = options.view_as(DirectOptions)
    if direct.direct_num_workers < 0:
        raise JobError("--direct_num_workers must be 1 or more, or 0 for every core")
    if not direct.direct_num_workers or not any(a.startswith("--direct_num") for a in arguments):
        direct.direct_num_workers = usable_cores()
    return options


def local_engine(options: PipelineOptions) -> FnApiRunner:
    """Returns the runner for one pipeline, and settles the mode in that pipeline's options.

    In `in_memory` mode, several workers are plain threads, and do run in parallel, since NumPy and
    Arrow release the GIL. `multi_threading` would only add gRPC between them, so it means the same.
    So does `multi_processing`, where it would not be safe.
    """
    direct = options.view_as(DirectOptions)
    mode, direct.direct_running_mode = direct.direct_running_mode, "in_memory"
    if mode != "multi_processing" or not can_use_worker_processes():
        return FnApiRunner()
    command = shlex.join([sys.executable, "-P", "-m", f"{__package__}.local_worker"])
    # Beam starts it through a shell, which Ctrl-C would kill.
    command = f"exec {command}" if os.name == "posix" else command
    return FnApiRunner(SubprocessSDKEnvironment.from_command_string(command))


@contextmanager
def local_conditions(monitor: WorkerMonitor) -> Iterator[None]:
    # It stays, since a stopped worker may log after the launcher has moved on.
    logging.getLogger("apache_beam.runners.common").addFilter(_is_news)
    # Beam warns that threads cannot help.
    warning = hiding_logs("If direct_num_workers is not equal to 1", FnApiRunner.__module__)
    with _ONE_PIPELINE_AT_A_TIME, tuned_for_local_workers(), warning:
        try:
            yield
        finally:
            monitor.stop()
            release_spare_memory()


def _is_news(record: logging.LogRecord) -> bool:
    return not (record.exc_info and is_reported(record.exc_info[1]))


def _check_arguments(arguments: Sequence[str], known: dict[str, Any]) -> None:
    """Beam ignores what it does not know, which would hide a misspelt option."""
    takes_value = False
    for argument in arguments:
        name, equals, _ = argument.removeprefix("--").partition("=")
        if not argument.startswith("--"):
            if not takes_value:
                raise JobError(f"unexpected {argument!r}; change a job's keys with --set KEY=VALUE")
        elif (
            name not in known and name.removeprefix("no_") not in known and f"{name}s" not in known
        ):
            choices = [f"--{each}" for each in [*known, "set", "json", "force", "refit"]]
            hint = suggest(f"--{name}", choices)
            raise JobError(f"--{name} is not an option of packmix or of Beam; {hint}")
        takes_value = argument.startswith("--") and not equals
