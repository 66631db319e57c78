"""Beam transforms over Arrow record batches, one for each stage of a build."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from .fit import FitCodecs, LoadCodecs
    from .mix import MixRows
    from .pack import PackFeatures
    from .read import ReadBatches
    from .write import WriteShards
    from .write_draft import WriteDraft
    from .write_pool import WritePool

__all__ = [
    "FitCodecs",
    "LoadCodecs",
    "MixRows",
    "PackFeatures",
    "ReadBatches",
    "WriteDraft",
    "WritePool",
    "WriteShards",
]

_MODULES = {
    "FitCodecs": "fit",
    "LoadCodecs": "fit",
    "MixRows": "mix",
    "PackFeatures": "pack",
    "ReadBatches": "read",
    "WriteDraft": "write_draft",
    "WritePool": "write_pool",
    "WriteShards": "write",
}


def __getattr__(name: str) -> Any:
    # Lazy, so that planning a job with preprocessing does not load what it will not run.
    if name not in _MODULES:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    import_module(".elements", __name__).code_all_batches()
    return getattr(import_module(f".{_MODULES[name]}", __name__), name)
