"""The `packmix` command: finds the subcommand, and turns errors into messages and exit statuses."""

import gc
import logging
import os
import signal
import sys
import threading
import traceback
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib import import_module
from typing import NoReturn

import click

from packmix.kernels.dispatch import describe_kernels, level_in_use
from packmix.quantize.progress import FIT_THREAD
from packmix.schemas.errors import JobError, PackmixError
from packmix.schemas.printing import printable

from ..runners.process import claim_process

# Imported on use, so that each command loads only what it needs.
_MODULES = {
    "init": "starter.job_text",
    "plan": "cli.commands",
    "tune": "cli.commands",
    "build": "cli.commands",
    "inspect": "cli.commands",
    "head": "cli.head",
    "diff": "cli.diff",
    "verify": "cli.maintenance",
    "report": "cli.report",
    "pin": "cli.maintenance",
    "prune": "cli.maintenance",
}
_TRACEBACK_FLAG = "--traceback"


class _Commands(click.Group):
    def list_commands(self, ctx: click.Context) -> list[str]:
        return list(_MODULES)

    def get_command(self, ctx: click.Context, cmd_name: str) -> click.Command | None:
        if cmd_name not in _MODULES:
            return None
        module = import_module(f"..{_MODULES[cmd_name]}", __package__)
        command: click.Command = getattr(module, f"{cmd_name}_command")
        return command


def _show_version(context: click.Context, _: click.Parameter, is_asked_for: bool) -> None:
    if is_asked_for:
        from importlib.metadata import version

        click.echo(f"packmix, version {version('packmix')}\nKernels: {describe_kernels()}")
        context.exit()


@click.group(cls=_Commands, context_settings={"help_option_names": ["-h", "--help"]})
@click.option(
    "--version",
    is_flag=True,
    is_eager=True,
    expose_value=False,
    callback=_show_version,
    help="Show the version and which kernels are in use, and exit.",
)
def packmix() -> None:
    """Quantize, bit-pack and pre-mix Parquet features into training shards.

    Exit status: 0 done, 1 failed while running, 2 bad job or input, 3 quality gate. Add
    --traceback to any command to see where an error arose.
    """


def _check_kernel_level() -> None:
    """Otherwise a misspelt variable would show only at the first kernel, deep into a build."""
    try:
        level_in_use()
    except ValueError as error:
        raise JobError(str(error)) from None


class _StandardError(logging.Handler):
    def emit(self, record: logging.LogRecord) -> None:
        level = "note" if record.levelno == logging.INFO else record.levelname.lower()
        click.echo(f"{level}: {record.getMessage()}", err=True)


@contextmanager
def _showing_logs() -> Iterator[None]:
    log, handler = logging.getLogger("packmix"), _StandardError()
    level, propagates = log.level, log.propagate
    log.addHandler(handler)
    log.setLevel(logging.INFO)
    # Beam gives the root logger a handler, which would show each line again.
    log.propagate = False
    try:
        yield
    finally:
        log.removeHandler(handler)
        log.setLevel(level)
        log.propagate = propagates


def run(arguments: Sequence[str]) -> int:
    """Runs one command line, and returns its exit status."""
    try:
        _check_kernel_level()
        plain = [each for each in arguments if each != _TRACEBACK_FLAG]
        with _showing_logs():
            return packmix.main(plain, "packmix", standalone_mode=False) or 0
    except click.ClickException as error:
        error.show()
        return error.exit_code
    except click.Abort:
        click.echo("Interrupted.", err=True)
        return 1
    except Exception as error:
        if _TRACEBACK_FLAG in arguments:
            traceback.print_exc()
        if isinstance(error, PackmixError):
            status, message = error.exit_status, str(error)
        else:
            status = 1
            message = printable(f"{type(error).__name__}: {error}; --traceback shows where")
        click.echo(f"error: {message}" if status else message, err=True)
        return status


def main() -> NoReturn:
    # A scheduler's timeout should clean up as Ctrl-C does.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    # Imports and plans make many objects and few cycles, so collecting often only costs time.
    gc.set_threshold(100_000)
    # A build keeps BLAS to one thread, and idle ones would spin against its workers at first.
    os.environ.setdefault("OPENBLAS_NUM_THREADS", "1")
    # Threads leave the GIL for each kernel and page, and would wait 5 ms to get it back.
    sys.setswitchinterval(0.0002)
    claim_process()
    status = run(sys.argv[1:])
    if status and any(thread.name == FIT_THREAD for thread in threading.enumerate()):
        # All has been cleaned up, and Python would wait for a fit that nobody wants.
        sys.stdout.flush()
        os._exit(status)
    gc.freeze()
    sys.exit(status)
