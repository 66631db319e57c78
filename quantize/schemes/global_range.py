"""`global`: GiGL's scheme, with one range for every feature and the same bytes."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Self

import numpy as np

from packmix.kernels.arrays import FLOAT32_MAX, Bytes, Floats, as_float32, tiles
from packmix.schemas.errors import JobError

from ..summaries.sketches import PooledSample, SignSums
from .fit_statistics import FitStatistics
from .lookup import DecodeTables
from .scheme import Scheme
from .table_codec import TableCodec

# GiGL clips at entries 5 and 994 of 1,000 evenly ranked values.
CLIP_ENTRIES = (5, 994)
LAST_ENTRY = 999
_LEAST_RANGE = 1e-5


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class GlobalCodec(TableCodec):
    """Even steps from `low` to `high`. At 1 bit, the sign, which decodes to one or the other."""

    scheme = "global"
    is_monotone = True
    low: float
    high: float

    @classmethod
    def from_statistics(cls, bits: int, width: int, statistics: Mapping[str, float]) -> Self:
        """Takes GiGL's `neg_mean` and `pos_mean` at 1 bit, or else `clip_min` and `clip_max`."""
        if bits not in SCHEME.bits:
            raise JobError(f"`global` takes 1, 2, 4 or 8 bits, not {bits}")
        names = _statistic_names(bits)
        low, high = (float(statistics.get(name, math.nan)) for name in names)
        finite = abs(low) <= FLOAT32_MAX and abs(high) <= FLOAT32_MAX
        if not finite or (bits > 1 and not 1e-45 < high - low <= FLOAT32_MAX):
            raise JobError(
                f"`global` at {bits} bits needs finite {names[0]} and {names[1]}, the first one "
                f"lower, and got {low} and {high}"
            )
        return cls(bits=bits, width=width, low=low, high=high)

    @property
    def statistics(self) -> dict[str, float]:
        """The two statistics under GiGL's names."""
        return dict(zip(_statistic_names(self.bits), (self.low, self.high), strict=True))

    def bounds(self) -> tuple[Floats, Floats]:
        low, high = (-FLOAT32_MAX, FLOAT32_MAX) if self.bits == 1 else (self.low, self.high)
        return np.full(self.width, low, np.float32), np.full(self.width, high, np.float32)

    def is_consistent(self) -> bool:
        return (
            super().is_consistent()
            and isinstance(self.bits, int)
            and all(abs(end) <= FLOAT32_MAX for end in (self.low, self.high))
            and (self.bits == 1 or self.low < self.high)
        )

    def _codes(self, block: Floats) -> Bytes:
        if self.bits == 1:
            return (block > 0).view(np.uint8)
        low, high, span = np.array([self.low, self.high, self.high - self.low], np.float32)
        top = np.float32(2**self.bits - 1)
        # A tiny range can round to less than its ends are apart, which would overflow the code.
        overflows = (high - low) / span > 1
        codes = np.empty_like(block, np.uint8)
        for _, (tile, out) in tiles(block, codes):
            # Exactly these float32 steps, in this order: any shortcut changes some bytes.
            steps = tile.clip(low, high)
            steps -= low
            steps /= span
            steps *= top
            np.rint(steps, out=steps)
            np.copyto(out, np.minimum(steps, top) if overflows else steps, casting="unsafe")
        return codes

    def decode_tables(self) -> DecodeTables:
        levels = np.array([self.low, self.high], np.float32)
        if self.bits > 1:
            shares = np.arange(2**self.bits, dtype=np.float32) / np.float32(2**self.bits - 1)
            levels = as_float32(np.float32(self.low) + shares * np.float32(self.high - self.low))
        code_bits = np.full(self.width, self.bits, np.uint8)
        return DecodeTables(code_bits, np.tile(levels, (self.width, 1)))


def _sketch(bits: float, width: int, expected_rows: int | None) -> SignSums | PooledSample:
    return SignSums() if bits == 1 else PooledSample(width, expected_rows)


def _fit(stats: FitStatistics) -> GlobalCodec:
    low, high = stats.sketch.means() if stats.bits == 1 else clip_points(stats.sketch.values())
    return GlobalCodec(bits=stats.bits, width=stats.width, low=low, high=high)


def clip_points(values: Floats) -> tuple[float, float]:
    """Returns the 0.5% and 99.5% points of finite values, by GiGL's rule for ranks."""
    if not len(values):
        return 0.0, _LEAST_RANGE
    ranks = [(entry * len(values) - 1) // LAST_ENTRY for entry in CLIP_ENTRIES]
    low, high = (np.partition(values, ranks)[ranks] + 0).tolist()
    if high <= low:
        high = max(low + _LEAST_RANGE, math.nextafter(low, math.inf))
    if high - low > FLOAT32_MAX:
        low, high = max(low, -FLOAT32_MAX / 2), min(high, FLOAT32_MAX / 2)
    return low, high


def _statistic_names(bits: float) -> tuple[str, str]:
    return ("neg_mean", "pos_mean") if bits == 1 else ("clip_min", "clip_max")


SCHEME = Scheme(
    fit=_fit,
    codec=GlobalCodec,
    sketch=_sketch,
    bits=(1, 2, 4, 8),
    has_missing_code=False,
    saturation_remedy="`global` has one range for all features; `scheme: auto` has one for each",
)
