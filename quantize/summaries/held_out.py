"""Sets some of a sample's rows aside, to judge what is fitted on the others."""

import numpy as np
from xxhash import xxh3_64_intdigest

from packmix.kernels.arrays import Bools, Floats, Keys

# A row with more copies than this share of the held-out rows would crowd the others out.
_MOST_COPIES = 1 / 8


def hold_out_rows(rows: Floats, count: int, *, in_place: bool = False) -> tuple[Floats, Floats]:
    """Returns about `count` of these shuffled rows, and the rest. Copies stay on one side."""
    if not count:
        return rows[:0], rows
    _, first, own, copies = np.unique(
        _hashes(rows), return_index=True, return_inverse=True, return_counts=True
    )
    order = np.argsort(first)
    order = order[copies[order] <= max(count * _MOST_COPIES, copies.min(initial=len(rows)))]
    chosen = order[: np.searchsorted(np.cumsum(copies[order]), count) + 1]
    is_held = np.isin(own, chosen)
    # If every row is the same, there is nothing to learn by heart.
    if not is_held.all():
        count = int(np.count_nonzero(is_held))
        early, late = np.flatnonzero(~is_held[:count]), count + np.flatnonzero(is_held[count:])
        if len(early):
            rows = rows if in_place else rows.copy()
            rows[early], rows[late] = rows[late], rows[early]
    return rows[:count], rows[count:]


def distinct_rows(rows: Floats) -> Floats:
    first = np.sort(np.unique(_hashes(rows), return_index=True)[1])
    return rows if len(first) == len(rows) else rows[first]


def find_copies(rows: Floats, held: Floats) -> Bools:
    return np.isin(_hashes(rows), _hashes(held)) if len(rows) else np.zeros(0, bool)


def _hashes(rows: Floats) -> Keys:
    return np.array([xxh3_64_intdigest(row.tobytes()) for row in rows], np.uint64)
