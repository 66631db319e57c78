"""What a scheme tells packmix about itself, and how to find one by name."""

from collections.abc import Callable
from dataclasses import dataclass, replace
from importlib import import_module
from typing import Protocol, Self

import numpy as np

from packmix.kernels.arrays import Array, Keys
from packmix.kernels.splitmix import scramble
from packmix.schemas.errors import InputError
from packmix.schemas.limits import MAX_WIDTH
from packmix.schemas.registry import SCHEMES

from ..codec import Codec
from ..summaries.sketches import DistinctValues
from .fit_statistics import FitStatistics


class TooFewBitsError(InputError):
    """A scheme cannot hold a group in its bits. Its message follows the group's name."""


class Sketch(Protocol):
    """What a scheme must learn from every train row. It may not depend on their order."""

    def add(self, matrix: Array, keys: Keys) -> None: ...

    def merge(self, other: Self) -> None: ...


@dataclass(frozen=True, kw_only=True)
class Scheme:
    """A module's `SCHEME`. Its codec encodes, decodes, is stored and runs on a device."""

    # Both are None for `auto`, which only chooses among the others.
    fit: Callable[[FitStatistics], Codec] | None
    codec: type[Codec] | None
    # Takes the bits, the width, and the rows that all workers will add, if that is known.
    sketch: Callable[[float, int, int | None], Sketch] | None = None
    bits: tuple[int, ...] = (1, 2, 3, 4, 5, 6, 7, 8)
    # Whether it also takes any `bits` over 0 and up to 8.
    fractional: bool = False
    # Whether it may code neighbouring frames together, and so needs a sample of them.
    codes_blocks: bool = False
    # Whether it is fitted without outliers, as a rotation must be. The build then reports them.
    drops_outliers: bool = False
    # Whether it gives far rows a size, and so decides by itself which values are outliers.
    holds_far_rows: bool = False
    max_width: int = MAX_WIDTH
    # Whether `missing: reserve` can work.
    has_missing_code: bool = True
    # Whether it keeps order rather than magnitude, so that rank error is the measure to judge by.
    keeps_order: bool = False
    saturation_remedy: str = "compare them with the data that the codec was fitted on"

    def takes(self, bits: float) -> bool:
        return self.fractional or bits in self.bits

    def suits(self, stats: FitStatistics) -> bool:
        has_missing = stats.missing == "auto" and stats.has_missing.any()
        can_code = self.has_missing_code or not (has_missing or stats.missing == "reserve")
        return self.takes(stats.bits) and stats.width <= self.max_width and can_code

    def fit_codec(self, stats: FitStatistics) -> Codec:
        assert self.fit is not None
        return self.fit(stats.without_outliers() if self.drops_outliers else stats)

    def with_own_sketch(self, stats: FitStatistics) -> FitStatistics:
        """Sketches the sample, for statistics that were gathered for another scheme or bits."""
        sketch = self.sketch and self.sketch(stats.bits, stats.width, None)
        if sketch is None or isinstance(sketch, DistinctValues):
            return stats
        sketch.add(stats.sample, scramble(np.arange(len(stats.sample))))
        return replace(stats, sketch=sketch)


def scheme_named(name: str) -> Scheme:
    found: Scheme = import_module(f".{SCHEMES[name]}", __package__).SCHEME
    return found


def keeps_order(name: str) -> bool:
    """Takes a name from stored metadata, which a newer packmix may have written."""
    return name in SCHEMES and scheme_named(name).keeps_order
