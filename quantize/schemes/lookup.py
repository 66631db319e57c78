"""The tables that describe decoding by lookup, and the device program that runs them."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import numpy.typing as npt

from packmix.kernels.arrays import Array

from ..device import DeviceOps, DeviceProgram


@dataclass(frozen=True)
class DecodeTables:
    """All that a decoder needs, in one form for every table codec.

    A packed row is `len(code_bits)` codes end to end, high bits first. Code `k` has `code_bits[k]`
    bits (1 to 8) and stands for `levels[k, code]`, which may be NaN. Those values are the decoded
    row, unless there is a basis: then the row is `values @ basis + offset`.
    """

    code_bits: npt.NDArray[np.uint8]
    levels: npt.NDArray[np.float32]
    basis: npt.NDArray[np.float32] | None = None
    offset: npt.NDArray[np.float32] | None = None


def device_program(tables: DecodeTables) -> DeviceProgram:
    bits = tables.code_bits.astype(np.int32)
    first_bit = np.cumsum(bits) - bits
    last_byte = (int(bits.sum()) - 1) // 8
    by_code = {
        "high": np.minimum(first_bit // 8, last_byte),
        "low": np.minimum(first_bit // 8 + 1, last_byte),
        "shift": 16 - first_bit % 8 - bits,
        "mask": (1 << bits) - 1,
        "first_level": np.arange(len(bits)) * tables.levels.shape[1],
    }
    floats = {"levels": tables.levels.reshape(-1), "basis": tables.basis, "offset": tables.offset}
    constants: dict[str, Array] = {name: each.astype(np.int32) for name, each in by_code.items()}
    constants |= {
        name: np.array(each, np.float32) for name, each in floats.items() if each is not None
    }
    return DeviceProgram(constants, _decode_on_device)


def _decode_on_device(ops: DeviceOps, constants: Mapping[str, Any], packed: Any) -> Any:
    # A code has at most 8 bits, so it lies within two neighbouring bytes.
    wide = ops.as_int32(packed)
    words = ops.take(wide, constants["high"]) * 256 + ops.take(wide, constants["low"])
    codes = ops.shift_right(words, constants["shift"]) & constants["mask"]
    values = ops.take(constants["levels"], codes + constants["first_level"])
    if "basis" not in constants:
        return values
    return ops.einsum("...i,ij->...j", values, constants["basis"]) + constants["offset"]
