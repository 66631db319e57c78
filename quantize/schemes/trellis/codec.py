"""The `trellis` codec: one coder for rows or lone frames, and maybe one for blocks of frames."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, fields, is_dataclass
from itertools import count, takewhile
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

from ...blocks import begins_block, block_starts, carrier_bytes, marked, unmarked
from ...codec import Codec
from ...device import DeviceProgram
from .coder import RowCoder
from .detail import DetailCoder
from .program import trellis_program
from .sizes import RowSizes

# The parts of a coder that are stored under a prefix of their own, and a key that each must have.
_PARTS = {"size": (RowSizes, "factors"), "detail": (DetailCoder, "row_bytes")}


@dataclass(frozen=True, eq=False, kw_only=True, repr=False)
class TrellisCodec(Codec):
    scheme = "trellis"
    single: RowCoder
    block: RowCoder | None = None
    # Whether each frame's last bit says if it lies inside a block. Format version 2 has no marks.
    marks_frames: bool = False

    @property
    def block_frames(self) -> int:
        return self.block.row_bytes // self.row_bytes if self.block else 1

    def bounds(self) -> tuple[Floats, Floats]:
        return self.single.bounds()

    def is_consistent(self) -> bool:
        coders = [(self.single, 1, None if self.block is None else 0)]
        coders += [(self.block, max(self.block_frames, 2), 1)] if self.block else []
        return (
            super().is_consistent()
            and self.marks_frames in (False, 1 < self.block_frames <= 8)
            and all(
                (coder.width, coder.row_bytes, coder.flag)
                == (frames * self.width, frames * self.row_bytes, flag)
                for coder, frames, flag in coders
            )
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
            members = self._members(block_starts(frames, self.block_frames))
            if self.single.size:
                # A far frame would drown its neighbours, or they it.
                members = members[~self.single.find_unusual(matrix)[members].any(axis=1)]
            packed = np.empty((len(matrix), self.row_bytes), np.uint8)
            blocks = self.block.encode(matrix[members].reshape(-1, self.block.width))
            blocks = blocks.reshape(*members.shape, self.row_bytes)
            packed[members] = marked(blocks) if self.marks_frames else blocks
            alone = _others(members, len(matrix))
            packed[alone] = self.single.encode(matrix[alone])
            return packed

    def decode(
        self, packed: npt.ArrayLike | bytes | Sequence[bytes | None]
    ) -> npt.NDArray[np.float32]:
        if self.block and isinstance(packed, np.ndarray) and packed.dtype == np.uint8:
            size = carrier_bytes(self.row_bytes, self.block_frames)
            if packed.shape[-1:] == (size,):
                decoded = self._decode_carriers(packed.reshape(-1, size))
                return self.constraints.apply(decoded).reshape(*packed.shape[:-1], self.width)
        return super().decode(packed)

    def decode_matrix(self, packed: Bytes) -> Floats:
        if self.block and (begins_block(packed) | self.marks_frames & packed[:, -1]).any():
            raise self._broken_block()
        return self.single.decode(packed)

    def decode_cells(self, packed: Bytes, frames: Counts) -> Floats:
        if self.block is None:
            return self.single.decode(packed)
        starts = block_starts(frames, self.block_frames)
        members = self._members(starts[begins_block(packed[starts])])
        alone = _others(members, len(packed))
        decoded = np.empty((len(packed), self.width), np.float32)
        decoded[members] = self._decode_blocks(packed.take(members, axis=0))
        decoded[alone] = self.decode_matrix(packed[alone])
        return decoded

    def on_device(self) -> DeviceProgram:
        return trellis_program(self.single, self.block, self.marks_frames)

    def stored(self) -> dict[str, Any]:
        own = super().stored()
        return _flat(own.pop("single"), "") | _flat(own.pop("block"), "block_") | own

    @classmethod
    def restored(cls, stored: Mapping[str, Any]) -> Self:
        block = _restored(RowCoder, stored, "block_") if "block_row_bytes" in stored else None
        single = _restored(RowCoder, stored, "")
        return super().restored({**stored, "single": single, "block": block})

    def _members(self, starts: Counts) -> Counts:
        """Returns `[blocks, frames]`: the frames of the blocks that start there."""
        return starts[:, None] + np.arange(self.block_frames)

    def _decode_blocks(self, blocks: Bytes) -> Floats:
        """From `[blocks, frames, row_bytes]` to `[blocks, frames, width]`."""
        assert self.block
        if self.marks_frames:
            if (blocks[..., -1] & 1 != (np.arange(self.block_frames) > 0)).any():
                raise self._broken_block()
            blocks = unmarked(blocks)
        decoded = self.block.decode(blocks.reshape(-1, self.block.row_bytes))
        return decoded.reshape(-1, self.block_frames, self.width)

    def _decode_carriers(self, carriers: Bytes) -> Floats:
        is_joined = begins_block(carriers)
        places = carriers[is_joined, -1]
        if (places >= self.block_frames).any():
            raise self._broken_block()
        decoded = np.empty((len(carriers), self.width), np.float32)
        blocks = carriers[is_joined, :-1].reshape(-1, self.block_frames, self.row_bytes)
        decoded[is_joined] = self._decode_blocks(blocks)[np.arange(len(places)), places]
        decoded[~is_joined] = self.single.decode(carriers[~is_joined, : self.row_bytes])
        return decoded

    def _broken_block(self) -> InputError:
        return InputError(
            f"this codec packs frames in blocks of {self.block_frames}, and these bytes begin or "
            "end inside one; decode a whole cell, or cut it at multiples of that many frames"
        )


def _others(members: Counts, frames: int) -> Counts:
    is_alone = np.ones(frames, bool)
    is_alone[members] = False
    return np.flatnonzero(is_alone)


def _flat(part: Any, prefix: str) -> dict[str, Any]:
    """Names each array or number of a part, and of its own parts, by the path to it."""
    if is_dataclass(part):
        named = [(each.name, getattr(part, each.name)) for each in fields(part)]
    elif isinstance(part, tuple):
        named = [(str(at), each) for at, each in enumerate(part)]
    else:
        return {} if part is None else {prefix.removesuffix("_"): part}
    return {k: v for name, each in named for k, v in _flat(each, f"{prefix}{name}_").items()}


def _restored(kind: Any, stored: Mapping[str, Any], prefix: str) -> Any:
    names = [each.name for each in fields(kind)]
    given = {name: stored[prefix + name] for name in names if prefix + name in stored}
    if "stages" in names:
        keys = takewhile(stored.__contains__, (f"{prefix}stages_{at}" for at in count()))
        given["stages"] = tuple(stored[key] for key in keys)
    for name, (part, key) in _PARTS.items():
        if name in names and f"{prefix}{name}_{key}" in stored:
            given[name] = _restored(part, stored, f"{prefix}{name}_")
    return kind(**given)
