"""Makes a job's paths absolute, so that it means the same wherever it runs."""

import glob
import os
import posixpath
import re
from collections.abc import Callable
from typing import Any

_URI = re.compile(r"([A-Za-z][A-Za-z0-9+.-]*://[^/]*)(.*)", re.DOTALL)
_PYTHON_FILE = re.compile(r"(.*\.py)(:\w+)?", re.DOTALL)


def is_uri(path: str) -> bool:
    return _URI.match(path) is not None


def anchor_paths(job: dict[str, Any], folder: str) -> None:
    """Starts each relative path of an unvalidated job at `folder`, in place."""

    def plain(path: str) -> str:
        return absolute_path(path, folder)

    def function(name: str) -> str:
        file = _PYTHON_FILE.fullmatch(name)
        return plain(file[1]) + (file[2] or "") if file else name

    def pattern(path: str) -> str:
        # An input that exists is taken literally. Any other is a glob, in which the folder's own
        # name must not match its neighbours.
        literal = plain(path)
        return literal if os.path.lexists(literal) else absolute_path(path, _escape(folder))

    def table(parent: Any, key: str) -> None:
        _replace(parent, key, pattern)
        _replace(parent.get(key), "path", pattern)
        _replace(parent.get(key), "ark_root", plain)

    table(job, "input")
    sources = _child(job.get("input"), "sources")
    for name in sources if isinstance(sources, dict) else ():
        table(sources, name)
    for key in ("output", "codecs_from", "transform_fn"):
        _replace(job, key, plain)
    _replace(job, "preprocessing_fn", function)
    for spec in job["pack"] if isinstance(job.get("pack"), list) else [job.get("pack")]:
        _replace(_child(spec, "importance"), "gradients", plain)
    stages = _child(job.get("mix"), "stages")
    for part in (job.get("mix"), *(stages if isinstance(stages, list) else ())):
        _replace(_child(part, "size"), "summary", plain)


def _child(node: Any, key: str) -> Any:
    return node.get(key) if isinstance(node, dict) else None


def _replace(node: Any, key: str, change: Callable[[str], str]) -> None:
    """Changes the path or paths at `key`, and leaves anything malformed to validation."""

    def changed(path: Any) -> Any:
        return change(str(path)) if isinstance(path, str | int | float) and path != "" else path

    if (given := _child(node, key)) is not None:
        node[key] = [*map(changed, given)] if isinstance(given, list) else changed(given)


def absolute_path(path: str, folder: str) -> str:
    if is_uri(path):
        return path
    path = os.path.expanduser(path)
    if not os.path.isabs(path) and (remote := _URI.match(folder)):
        return remote[1] + posixpath.normpath(posixpath.join(remote[2] or "/", path))
    return os.path.normpath(os.path.join(folder, path))


def _escape(folder: str) -> str:
    remote = _URI.match(folder)
    return remote[1] + glob.escape(remote[2]) if remote else glob.escape(folder)
