"""How much an error counts, by its direction."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from typing import Self

import numpy as np

from packmix.kernels.arrays import Counts, Doubles, Floats, as_float32

# The share of the weight that all directions get alike, since a sample misses some that matter.
_LEAST_EVEN_SHARE = 0.1
_ROWS_FOR_A_DIAGONAL = 16


@dataclass(frozen=True)
class Metric:
    """An error `e` counts `even * |e|**2 + |gradients @ e|**2`, which on average is `|e|**2`."""

    gradients: Floats
    even: float

    @classmethod
    def of(cls, gradients: Floats, *, is_diagonal: bool = False) -> Self:
        """Takes gradients of any size. Few are enough if only `along` will be used."""
        count, width = gradients.shape
        unknowns = _ROWS_FOR_A_DIAGONAL if is_diagonal else width
        even = max(_LEAST_EVEN_SHARE, unknowns / (unknowns + count))
        if not (largest := np.abs(gradients).max(initial=0)):
            return cls(gradients[:0], 1)
        total = np.square(gradients := gradients / largest).sum(dtype=np.float64)
        return cls(gradients * np.float32(np.sqrt((1 - even) * width / total)), even)

    def among(self, features: Counts) -> Self:
        return type(self)(self.gradients.take(features, axis=1), self.even)

    def mean_error(self, errors: Floats) -> float:
        """Returns the mean over values of `[rows, width]` errors."""
        plain, felt = (
            np.einsum("ij,ij->", each, each, dtype=np.float64)
            for each in (errors, errors @ self.gradients.T)
        )
        return float(self.even * plain + felt) / max(errors.size, 1)

    def along(self, rotate: Callable[[Floats], Floats]) -> Doubles:
        """Returns what an error counts along each axis of a rotation."""
        return np.asarray(self.even + np.square(rotate(self.gradients)).sum(0, dtype=np.float64))

    @cached_property
    def roots(self) -> tuple[Doubles, Doubles] | None:
        """The matrix after which errors count alike in all directions, and its inverse."""
        if not len(self.gradients):
            return None
        sums, axes = np.linalg.eigh(as_float32(self.gradients.T @ self.gradients).astype("d"))
        stretches = np.sqrt(self.even + np.maximum(sums, 0))
        return (axes * stretches) @ axes.T, (axes / stretches) @ axes.T
