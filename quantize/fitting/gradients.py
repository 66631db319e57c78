"""Reads the file that `importance.gradients` names."""

import io
import math

import numpy as np

from packmix.kernels.arrays import Floats, as_float32, slices
from packmix.schemas.errors import JobError
from packmix.storage.filesystems.location import Location

from ..groups import FeatureGroup

_MOST_FILE_BYTES = 1 << 30
_MOST_VALUES = 1 << 24
_LEAST_ROWS = 16
_HOW_TO_SAVE = "save an array of floats with `np.save`, after `.float()` if it is bfloat16"


def read_gradients(group: FeatureGroup) -> Floats | None:
    """Returns `[rows, width]`, thinned evenly if there are many, and without rows of zeros."""
    if not (path := group.importance and group.importance.gradients):
        return None
    where = f"packed group {group.name!r}: `importance.gradients`, {path},"
    if (file := Location(path).stat()) is None:
        raise JobError(f"{where} does not exist; check the path")
    if file.size > _MOST_FILE_BYTES:
        raise JobError(f"{where} is over 1 GiB; a few thousand rows are enough")
    try:
        array = np.lib.format.read_array(io.BytesIO(Location(path).read()), allow_pickle=False)
    except (ValueError, EOFError, MemoryError):
        raise JobError(f"{where} is not a whole .npy file; {_HOW_TO_SAVE}") from None
    if array.dtype.kind != "f" or array.ndim < 2:
        raise JobError(f"{where} holds {array.dtype} of shape {list(array.shape)}; {_HOW_TO_SAVE}")
    # Until a plain list's rows are read, its width is unknown.
    shape = group.shape or array.shape[-1:]
    width = math.prod(shape)
    is_flat = len(shape) == 1 and width in np.cumprod(array.shape[:0:-1])
    if not (array.shape[1:][-len(shape) :] == shape or array.shape[-1] == width or is_flat):
        raise JobError(
            f"{where} has shape {list(array.shape)}, and the group's rows have {list(shape)}; "
            "give a gradient of that shape for each sampled row"
        )
    rows = array.reshape(-1, width or 1)
    sizes = np.zeros(len(rows))
    for part in slices(len(rows), (1 << 20) // rows.shape[1]):
        sizes[part] = np.abs(rows[part]).max(axis=1)
    if len(wrong := np.flatnonzero(~np.isfinite(sizes))):
        raise JobError(f"{where} has NaN or infinity in row {wrong[0]}; collect them in float32")
    if len(real := np.flatnonzero(sizes)) < _LEAST_ROWS:
        raise JobError(
            f"{where} has {len(real)} rows that are not all zeros, and needs {_LEAST_ROWS}; "
            "check that the loss depends on these values"
        )
    chosen = np.sort(np.random.default_rng(0).permutation(real)[: _MOST_VALUES // width])
    return as_float32(rows[chosen].astype(np.float64) / sizes[chosen].max())
