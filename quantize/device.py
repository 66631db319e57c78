"""Decoding on an accelerator, written once for every framework."""

from collections.abc import Callable, Mapping
from typing import Any, NamedTuple, Protocol

from packmix.kernels.arrays import Array


class DeviceOps(Protocol):
    """What frameworks spell differently. Their arrays all have arithmetic, `&` and `>`."""

    def as_int32(self, array: Any) -> Any: ...

    def take(self, array: Any, indices: Any) -> Any:
        """Returns `array[..., indices]`."""

    def take_rows(self, table: Any, indices: Any) -> Any:
        """Returns `table[indices]`."""

    def rint(self, array: Any) -> Any:
        """Rounds halves to even."""

    def where(self, condition: Any, chosen: Any, other: Any) -> Any: ...

    def join_frames(self, array: Any, count: int) -> Any:
        """Lays every `count` frames of `[..., frames, size]` side by side, filling with zeros."""

    def part_frames(self, array: Any, count: int, like: Any) -> Any:
        """Undoes `join_frames`, and keeps as many frames as `like` has."""

    def shift_right(self, array: Any, bits: Any) -> Any: ...

    def reshape(self, array: Any, last_axes: int, shape: tuple[int, ...]) -> Any:
        """Replaces the last axes by `shape`. The leading ones may be unknown, or empty."""

    def einsum(self, subscripts: str, rows: Any, constant: Any) -> Any:
        """Multiplies float32 to its full precision, whatever the model or the process uses."""


class DeviceProgram(NamedTuple):
    # int32 or float32. An adapter keeps them on the device.
    constants: Mapping[str, Array]
    # From the constants and uint8 `[..., row_bytes]` to float32 `[..., width]`. It can be pickled.
    decode: Callable[[DeviceOps, Mapping[str, Any], Any], Any]
