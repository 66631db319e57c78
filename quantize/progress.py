"""Lets whoever runs a long fit hear how it goes, and end it by raising."""

from collections.abc import Callable
from contextvars import ContextVar

FIT_THREAD = "packmix-fit"
# Is given what the fit now starts on, or nothing if it only goes on.
LISTENER: ContextVar[Callable[[str], None]] = ContextVar("listener", default=lambda _: None)


def report(doing: str = "") -> None:
    LISTENER.get()(doing)
