"""Runs a build's pipelines, here or on a cluster, and turns their failures into plain errors."""

import logging
import os
import re
import threading
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress

import apache_beam as beam
from apache_beam.metrics import MetricsFilter
from apache_beam.options import pipeline_options
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.runners.portability.fn_api_runner import FnApiRunner, worker_handlers
from threadpoolctl import threadpool_limits

from ..schemas.errors import JobError, PackmixError, suggest
from ..transforms.activity import Activity, OnProgress
from .remote import fresh_options, prepare_remote
from .worker_errors import plain_error

# `DirectRunner` itself would first try to download another runner.
_LOCAL_RUNNER = re.compile(r"(.*\.)?(direct|fnapi|switchingdirect)(runner)?", re.IGNORECASE)

# The local runner deals bundles to its workers by one counter for the whole process.
_ONE_LOCAL_PIPELINE = threading.Lock()


class DryRunError(PackmixError):
    """Ends a `--dry_run`, in which there is no first result to plan the rest from."""

    exit_status = 0


class Runner:
    def __init__(self, options: PipelineOptions, is_local: bool) -> None:
        self._options = options
        self.is_local = is_local
        # By pipeline. A runner may report none.
        self.counters: dict[str, dict[str, int]] = {}

    def run(
        self, name: str, add_steps: Callable[[beam.Pipeline], object], on_progress: OnProgress
    ) -> None:
        """Runs one pipeline to its end."""
        activity = Activity(on_progress)
        try:
            with _local_conditions(self._options) if self.is_local else ExitStack():
                pipeline = self._new_pipeline(name)
                activity.watch(pipeline)
                add_steps(pipeline)
                result = pipeline.run()
                if self._options.view_as(pipeline_options.TestOptions).dry_run:
                    raise DryRunError(
                        f"Dry run: translated the {name} pipeline; nothing was submitted or "
                        "published."
                    )
                if (state := result.wait_until_finish()) != "DONE":
                    raise PackmixError(f"the {name} pipeline ended {state}; see the runner's logs")
        except Exception as error:
            raise plain_error(error, name) from error
        finally:
            activity.stop()
        self.counters[name] = _counters(result)

    def _new_pipeline(self, name: str) -> beam.Pipeline:
        options = fresh_options(self._options)
        cloud = options.view_as(pipeline_options.GoogleCloudOptions)
        if cloud.job_name:
            cloud.job_name = f"{cloud.job_name}-{name}"
        try:
            return beam.Pipeline(FnApiRunner() if self.is_local else None, options)
        except ValueError as error:
            raise JobError(f"Beam refused its options: {error}") from None


@contextmanager
def open_runner(
    beam_args: Sequence[str], paths: Sequence[str], extras: Sequence[str]
) -> Iterator[Runner]:
    """Checks Beam's options, before anything is written. Workers will use `paths` and `extras`."""
    arguments = ["--dry_run=true" if each == "--dry_run" else each for each in beam_args]
    try:
        options = PipelineOptions(arguments)
        name = options.view_as(pipeline_options.StandardOptions).runner
        direct = options.view_as(pipeline_options.DirectOptions)
        known = options.get_all_options()
    except SystemExit:
        raise JobError("a Beam option has no value, or a wrong one; see the line above") from None
    if name and not _LOCAL_RUNNER.fullmatch(name):
        with prepare_remote(options, paths, extras):
            yield Runner(options, is_local=False)
        return
    _check_local_arguments(arguments, list(known))
    if known["dry_run"]:
        raise JobError("--dry_run is for Dataflow; `packmix plan` previews a local build")
    if direct.direct_num_workers < 0:
        raise JobError("--direct_num_workers must be 1 or more, or 0 for every core")
    if not direct.direct_num_workers or not any(a.startswith("--direct_num") for a in arguments):
        direct.direct_num_workers = _usable_cores()
    yield Runner(options, is_local=True)


def _check_local_arguments(arguments: Sequence[str], known: Sequence[str]) -> None:
    """Beam ignores what it does not know, which would hide a misspelt option."""
    takes_value = False
    for argument in arguments:
        name, equals, _ = argument.removeprefix("--").partition("=")
        if argument.startswith("--"):
            if not any(each.startswith(name) or name == f"no_{each}" for each in known):
                hint = suggest(f"--{name}", [f"--{each}" for each in [*known, "set", "json"]])
                raise JobError(f"--{name} is not an option of packmix or of Beam; {hint}")
        elif not takes_value:
            raise JobError(
                f"unexpected argument {argument!r}; change job keys with --set KEY=VALUE"
            )
        takes_value = argument.startswith("--") and not equals


def _usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


@contextmanager
def _local_conditions(options: PipelineOptions) -> Iterator[None]:
    """In Beam's `in_memory` mode, several workers are plain threads with no gRPC between them.

    NumPy and Arrow release the GIL, so they do run in parallel, whatever Beam's warning says.
    """
    loggers = map(logging.getLogger, ("apache_beam", "apache_beam.runners.worker.sdk_worker"))
    with ExitStack() as restore:
        restore.enter_context(_ONE_LOCAL_PIPELINE)
        restore.enter_context(threadpool_limits(1, "blas"))
        # A failing worker's error is raised anyway, so its traceback need not be logged too.
        for logger in (each for each in loggers if each.level == logging.NOTSET):
            restore.callback(logger.setLevel, logger.level)
            if not logging.getLogger().isEnabledFor(logging.INFO):
                logger.setLevel(logging.CRITICAL)
        # With this timer on, `multi_threading` now and then corrupts a large element.
        timer = worker_handlers.DATA_BUFFER_TIME_LIMIT_MS
        restore.callback(setattr, worker_handlers, "DATA_BUFFER_TIME_LIMIT_MS", timer)
        worker_handlers.DATA_BUFFER_TIME_LIMIT_MS = 0
        yield


def _counters(result: beam.runners.runner.PipelineResult) -> dict[str, int]:
    totals: Counter[str] = Counter()
    with suppress(NotImplementedError):
        for counter in result.metrics().query(MetricsFilter().with_namespace("packmix"))[
            "counters"
        ]:
            totals[counter.key.metric.name] += counter.result or 0
    return dict(sorted(totals.items()))
