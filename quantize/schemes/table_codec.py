"""The base of codecs that give each row a run of codes, and decode them by table."""

from abc import abstractmethod
from collections.abc import Iterator
from dataclasses import dataclass
from functools import cached_property
from typing import Any, ClassVar

import numpy as np

from packmix.kernels.arrays import (
    Array,
    Bools,
    Bytes,
    Counts,
    Floats,
    as_float32,
    find_missing,
    is_column_major,
    quick_arithmetic,
    slices,
)
from packmix.kernels.bits import BitLayout
from packmix.kernels.coder import Coder
from packmix.kernels.levels import LevelLookup, Line
from packmix.kernels.statistics import SaturationCounts

from ..codec import Codec
from ..device import DeviceProgram
from .lookup import DecodeTables, device_program

# Not powers of two, at which a block's columns would evict each other from the cache.
_BLOCK_VALUES = 64 * 8000
_COLUMN_BLOCK_ROWS = 8000


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class TableCodec(Codec):
    """Each frame is coded alone, so where cells begin makes no difference."""

    _least_block_rows: ClassVar[int] = 1

    @abstractmethod
    def decode_tables(self) -> DecodeTables:
        """Describes decoding. A feature's top level is NaN if that code means missing."""

    def encode_matrix(
        self, matrix: Array, frames: Counts | None = None, *, complete: bool = False
    ) -> Bytes:
        packed = np.empty((len(matrix), self.row_bytes), np.uint8)
        for rows in self._blocks(matrix):
            self._pack(as_float32(matrix[rows]), packed[rows], rows.start, complete)
        return packed

    def decode_matrix(self, packed: Bytes) -> Floats:
        return self._lookup.decode(packed)

    def on_device(self) -> DeviceProgram:
        return device_program(self.decode_tables())

    def stored(self) -> dict[str, Any]:
        # With the tables, a reader needs to know nothing of the scheme.
        return super().stored() | vars(self.decode_tables())

    @abstractmethod
    def _codes(self, block: Floats) -> Bytes:
        """Returns a new `[rows, codes]` matrix for a block without NaN, in either layout."""

    def _line(self) -> Line | None:
        """Gives the levels as arithmetic, if they are evenly spaced."""
        return None

    def _blocks(self, matrix: Array) -> Iterator[slice]:
        step = max(_BLOCK_VALUES // self.width, self._least_block_rows)
        return slices(len(matrix), max(step, _COLUMN_BLOCK_ROWS * is_column_major(matrix)))

    def _pack(self, block: Floats, out: Bytes, first_row: int, complete: bool) -> None:
        missing = None if complete else find_missing(block)
        if missing is not None:
            block = self._fill_missing(block, missing, self._takes_missing, first_row)
        with quick_arithmetic():
            codes = self._codes(block)
            if missing is not None and self.imputed is None:
                codes |= missing.view(np.uint8) * np.uint8(2**self.bits - 1)
        self._lookup.layout.pack(codes, out)

    @cached_property
    def _takes_missing(self) -> Bools:
        tables = self.decode_tables()
        return np.isnan(tables.levels[:, -1]) if tables.basis is None else np.zeros(1, bool)

    @cached_property
    def _lookup(self) -> LevelLookup:
        tables = self.decode_tables()
        return LevelLookup(BitLayout(tables.code_bits), tables.levels, self._line())


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class ValueCodec(TableCodec):
    """Each value's code depends on it alone, so that one pass can code, pack and count a row."""

    is_monotone = True

    @property
    @abstractmethod
    def _coder(self) -> Coder: ...

    def is_consistent(self) -> bool:
        return super().is_consistent() and isinstance(self.bits, int)

    def encode_matrix(
        self, matrix: Array, frames: Counts | None = None, *, complete: bool = False
    ) -> Bytes:
        return self._in_one_pass(matrix, None)

    def encode_counting(
        self, matrix: Array, frames: Counts | None, saturation: SaturationCounts, *, complete: bool
    ) -> Bytes:
        if complete:
            return self._in_one_pass(matrix, saturation)
        saturation.add(matrix)
        return super().encode_matrix(matrix)

    def _in_one_pass(self, matrix: Array, saturation: SaturationCounts | None) -> Bytes:
        packed = np.empty((len(matrix), self.row_bytes), np.uint8)
        for rows in self._blocks(matrix):
            block, part = as_float32(matrix[rows]), saturation and saturation.part(rows)
            if not self._coder.encode(block, self._lookup.layout, packed[rows], part):
                self._pack(block, packed[rows], rows.start, complete=False)
        return packed

    def _codes(self, block: Floats) -> Bytes:
        return self._coder.codes(block)
