"""The interface that every scheme shares."""

from abc import ABC, abstractmethod
from dataclasses import dataclass
from typing import ClassVar

import numpy as np
import numpy.typing as npt


@dataclass(frozen=True)
class DecodeTables:
    """All that a decoder needs, in one form for every scheme.

    A packed row is `len(code_bits)` codes end to end, high bits first. Code `k` has `code_bits[k]`
    bits (0 to 8; a code of no bits is 0) and stands for `levels[k, code]`, which may be NaN. Those
    values are the decoded row, unless there is a basis: then the row is `values @ basis + offset`.
    """

    code_bits: npt.NDArray[np.uint8]
    levels: npt.NDArray[np.float32]
    basis: npt.NDArray[np.float32] | None = None
    offset: npt.NDArray[np.float32] | None = None


class Codec(ABC):
    """Turns rows of `width` numbers into rows of `row_bytes` bytes, and back."""

    scheme: ClassVar[str]
    bits: int
    width: int
    row_bytes: int

    @abstractmethod
    def encode(self, values: npt.ArrayLike) -> npt.NDArray[np.uint8]:
        """Packs `[..., width]` values into `[..., row_bytes]` bytes."""

    @abstractmethod
    def decode(self, packed: npt.ArrayLike | bytes) -> npt.NDArray[np.float32]:
        """Unpacks `[..., row_bytes]` bytes into `[..., width]` values."""

    @abstractmethod
    def decode_tables(self) -> DecodeTables:
        """Describes decoding, for accelerators and other languages."""
