"""The `trellis` codec: one coder for rows or lone frames, and maybe one for blocks of frames."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields
from typing import Any, Self

import numpy as np
import numpy.typing as npt

from packmix.kernels.arrays import (
    Array,
    Bytes,
    Counts,
    Floats,
    as_float32,
    find_missing,
    quick_arithmetic,
)
from packmix.schemas.errors import InputError

from ...blocks import begins_block, block_starts, carrier_bytes
from ...codec import Codec
from ...device import DeviceProgram
from .coder import RowCoder
from .program import trellis_program

_BLOCK_PREFIX = "block_"


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class TrellisCodec(Codec):
    scheme = "trellis"
    single: RowCoder
    block: RowCoder | None = None

    @property
    def block_frames(self) -> int:
        return self.block.row_bytes // self.row_bytes if self.block else 1

    def bounds(self) -> tuple[Floats, Floats]:
        return self.single.low, self.single.high

    def is_consistent(self) -> bool:
        coders = [(self.single, 1, None if self.block is None else 0)]
        coders += [(self.block, max(self.block_frames, 2), 1)] if self.block else []
        return super().is_consistent() and all(
            (len(coder.low), coder.row_bytes, coder.flag)
            == (frames * self.width, frames * self.row_bytes, flag)
            for coder, frames, flag in coders
        )

    def encode_matrix(
        self, matrix: Array, frames: Counts | None = None, *, complete: bool = False
    ) -> Bytes:
        matrix = as_float32(matrix)
        if not complete and (missing := find_missing(matrix)) is not None:
            matrix = self._fill_missing(matrix, missing, np.zeros(self.width, bool), 0)
        with quick_arithmetic():
            if self.block is None or frames is None:
                return self.single.encode(matrix)
            joined, alone = self._parted(block_starts(frames, self.block_frames), len(matrix))
            packed = np.empty((len(matrix), self.row_bytes), np.uint8)
            blocks = matrix[joined].reshape(-1, len(self.block.low))
            packed[joined] = self.block.encode(blocks).reshape(-1, self.row_bytes)
            packed[alone] = self.single.encode(matrix[alone])
            return packed

    def decode(
        self, packed: npt.ArrayLike | bytes | Sequence[bytes | None]
    ) -> npt.NDArray[np.float32]:
        if self.block and isinstance(packed, np.ndarray) and packed.dtype == np.uint8:
            size = carrier_bytes(self.row_bytes, self.block_frames)
            if packed.shape[-1:] == (size,):
                decoded = self._decode_carriers(self.block, packed.reshape(-1, size))
                return self.constraints.apply(decoded).reshape(*packed.shape[:-1], self.width)
        return super().decode(packed)

    def decode_matrix(self, packed: Bytes) -> Floats:
        if self.block and begins_block(packed).any():
            raise self._broken_block()
        return self.single.decode(packed)

    def decode_cells(self, packed: Bytes, frames: Counts) -> Floats:
        if self.block is None:
            return self.single.decode(packed)
        starts = block_starts(frames, self.block_frames)
        joined, alone = self._parted(starts[begins_block(packed[starts])], len(packed))
        decoded = np.empty((len(packed), self.width), np.float32)
        blocks = packed.take(joined, axis=0).reshape(-1, self.block.row_bytes)
        decoded[joined] = self.block.decode(blocks).reshape(-1, self.width)
        decoded[alone] = self.decode_matrix(packed[alone])
        return decoded

    def on_device(self) -> DeviceProgram:
        return trellis_program(self.single, self.block)

    def stored(self) -> dict[str, Any]:
        own = super().stored()
        for prefix, coder in (("", own.pop("single")), (_BLOCK_PREFIX, own.pop("block"))):
            if coder:
                own |= {prefix + each.name: getattr(coder, each.name) for each in fields(coder)}
        return own

    @classmethod
    def restored(cls, stored: Mapping[str, Any]) -> Self:
        def coder(prefix: str) -> RowCoder:
            given = {each.name: stored.get(prefix + each.name) for each in fields(RowCoder)}
            return RowCoder(**given)  # type: ignore[arg-type]

        block = coder(_BLOCK_PREFIX) if f"{_BLOCK_PREFIX}row_bytes" in stored else None
        return super().restored({**stored, "single": coder(""), "block": block})

    def _parted(self, starts: Counts, frames: int) -> tuple[Counts, Counts]:
        """Returns the frames of the blocks that start there, and all the others."""
        joined = (starts[:, None] + np.arange(self.block_frames)).ravel()
        is_alone = np.ones(frames, bool)
        is_alone[joined] = False
        return joined, np.flatnonzero(is_alone)

    def _decode_carriers(self, block: RowCoder, carriers: Bytes) -> Floats:
        is_joined = begins_block(carriers)
        places = carriers[is_joined, -1]
        if (places >= self.block_frames).any():
            raise self._broken_block()
        decoded = np.empty((len(carriers), self.width), np.float32)
        blocks = block.decode(carriers[is_joined, :-1]).reshape(-1, self.block_frames, self.width)
        decoded[is_joined] = blocks[np.arange(len(places)), places]
        decoded[~is_joined] = self.single.decode(carriers[~is_joined, : self.row_bytes])
        return decoded

    def _broken_block(self) -> InputError:
        return InputError(
            f"this codec packs frames in blocks of {self.block_frames}, and these bytes begin or "
            "end inside one; decode a whole cell, or cut it at multiples of that many frames"
        )
