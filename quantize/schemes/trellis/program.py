"""Decoding `trellis` on an accelerator: shifts, lookups and matrix products, with no scan."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from packmix.kernels.arrays import Array
from packmix.kernels.trellis import SUBSETS, first_level

from ...device import DeviceOps, DeviceProgram
from .coder import RowCoder

_FLAG_SHIFT = 7


def trellis_program(single: RowCoder, block: RowCoder | None) -> DeviceProgram:
    rows = _RowProgram("", len(single.axes))
    constants = rows.constants(single)
    if block is None:
        return DeviceProgram(constants, rows)
    blocks, frames = _RowProgram("block_", len(block.axes)), block.row_bytes // single.row_bytes
    constants |= blocks.constants(block)
    constants["first_bytes"] = np.zeros(frames, np.int32)
    constants["last_bytes"] = np.full(frames, block.row_bytes - 1, np.int32)
    return DeviceProgram(
        constants, _FrameProgram(rows, blocks, frames, single.row_bytes, len(single.low))
    )


@dataclass(frozen=True)
class _RowProgram:
    prefix: str
    bases: int

    def constants(self, coder: RowCoder) -> dict[str, Array]:
        whole = {"subsets": SUBSETS, "first_level": first_level(coder.code_bits)}
        named = ("centre", "gain", "window", "pick"), (coder.centre_field, *coder.trellis.fields)
        for name, field in zip(*named, strict=True):
            whole |= {f"{name}_{part}": array for part, array in field._asdict().items()}
        for later in (1, 2):
            whole[f"later_{later}"] = np.minimum(
                np.arange(coder.row_bytes) + later, coder.row_bytes - 1
            )
        whole["own"] = np.arange(coder.row_bytes)
        floats = {"levels": coder.levels, "centres": coder.centres, "spreads": coder.spreads}
        floats["factors"] = coder.gains * coder.decoded_unit
        whole["basis_of"] = coder.basis_of
        floats["uses"] = np.eye(self.bases, dtype=np.float32)
        floats |= {f"axes_{at}": axes.astype(np.float32) for at, axes in enumerate(coder.axes)}
        arrays = {name: array.astype(np.int32) for name, array in whole.items()} | floats
        return {self.prefix + name: np.array(array) for name, array in arrays.items()}

    def __call__(self, ops: DeviceOps, constants: Mapping[str, Any], packed: Any) -> Any:
        """Reads a row from the start of the last axis."""

        def table(name: str) -> Any:
            return constants[self.prefix + name]

        def field(name: str) -> Any:
            word = ops.take(words, table(f"{name}_byte"))
            return ops.shift_right(word, table(f"{name}_shift")) & table(f"{name}_mask")

        wide = ops.as_int32(packed)
        words = ops.take(wide, table("own")) * 256 + ops.take(wide, table("later_1"))
        words = words * 256 + ops.take(wide, table("later_2"))
        centre = field("centre")[..., 0]
        centres, basis = (ops.take_rows(table(name), centre) for name in ("centres", "basis_of"))
        if not table("first_level").shape[0]:
            return centres
        places = ops.take(table("subsets"), field("window")) + field("pick") * 4
        levels = ops.take(table("levels"), places + table("first_level"))
        whole = ops.rint(levels * ops.take_rows(table("spreads"), basis))
        # Every row meets every basis: gathering its own would move far more memory.
        uses = ops.take_rows(table("uses"), basis)
        residuals = sum(
            ops.einsum("...i,ij->...j", whole * uses[..., at : at + 1], table(f"axes_{at}"))
            for at in range(self.bases)
        )
        return residuals * ops.take(table("factors"), field("gain")) + centres


@dataclass(frozen=True)
class _FrameProgram:
    """Decodes each frame both alone and in its block, and keeps what the block's flag says."""

    single: _RowProgram
    block: _RowProgram
    frames: int
    row_bytes: int
    width: int

    def __call__(self, ops: DeviceOps, constants: Mapping[str, Any], packed: Any) -> Any:
        wide = ops.as_int32(packed)
        alone = self.single(ops, constants, wide)
        if packed.shape[-1] != self.row_bytes:
            return self._from_carriers(ops, constants, wide, alone)
        # One is added so that the zeros which fill the last block can be told from bytes.
        blocks = ops.join_frames(wide + 1, self.frames)
        firsts, lasts = (
            ops.part_frames(ops.take(blocks, constants[name]), self.frames, packed)
            for name in ("first_bytes", "last_bytes")
        )
        decoded = self.block(ops, constants, (blocks - 1) & 255)
        joined = ops.where(lasts > 0, ops.part_frames(decoded, self.frames, packed), np.nan)
        return ops.where(firsts > 1 << _FLAG_SHIFT, joined, alone)

    def _from_carriers(
        self, ops: DeviceOps, constants: Mapping[str, Any], wide: Any, alone: Any
    ) -> Any:
        blocks, places = self.block(ops, constants, wide), wide[..., -1:]
        joined = blocks[..., : self.width]
        for place in range(1, self.frames):
            own = blocks[..., place * self.width : (place + 1) * self.width]
            joined = ops.where(places >= place, own, joined)
        return ops.where(wide[..., :1] >= 1 << _FLAG_SHIFT, joined, alone)
