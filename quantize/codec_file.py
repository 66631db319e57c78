"""The codec file: an uncompressed `.npz` of plain arrays with a JSON header, and no dates."""

import io
import json
import zipfile
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from packmix.kernels.arrays import Array
from packmix.schemas.errors import DatasetError
from packmix.schemas.registry import SCHEMES
from packmix.schemas.stored.metadata import FORMAT_VERSION

from .codec import Codec
from .schemes.scheme import scheme_named

_HEADER = "header.json"
_COMPOSITE = "composite"
# zipfile raises RuntimeError for a flag that it does not support.
DAMAGE_ERRORS = (
    ValueError,
    LookupError,
    TypeError,
    AttributeError,
    ArithmeticError,
    RuntimeError,
    EOFError,
    zipfile.BadZipFile,
)


def write_codec_file(codec: Codec, header: Mapping[str, Any], arrays: Mapping[str, Array]) -> bytes:
    """Stores a codec, along with the caller's header keys and arrays."""
    own = codec.stored()
    stored = {name: value for name, value in own.items() if isinstance(value, np.ndarray)}
    plain = {name: value for name, value in own.items() if name not in stored and value is not None}
    described = {"version": FORMAT_VERSION, "scheme": codec.scheme, **plain, **header}
    members = {name: _canonical(array) for name, array in sorted({**stored, **arrays}.items())}
    return write_npz(members, json.dumps(described, sort_keys=True, allow_nan=False))


def write_composite_file(files: Sequence[bytes]) -> bytes:
    """Stores the files of a group's codecs, each as it is."""
    header = {"version": FORMAT_VERSION, "scheme": _COMPOSITE, "members": len(files)}
    members = {f"member_{at}": np.frombuffer(data, np.uint8) for at, data in enumerate(files)}
    return write_npz(members, json.dumps(header, sort_keys=True))


def composite_members(data: bytes) -> list[bytes]:
    """Undoes `write_composite_file`. Returns nothing for the file of one codec."""
    with np.load(io.BytesIO(data), allow_pickle=False) as archive:
        header = json.loads(archive[_HEADER])
        if header["scheme"] != _COMPOSITE or header["version"] > FORMAT_VERSION:
            return []
        return [archive[f"member_{at}"].tobytes() for at in range(header["members"])]


def write_npz(arrays: Mapping[str, Array], header: str | None = None) -> bytes:
    """Writes no dates, so that the bytes are the same at any time and on any system."""
    sink = io.BytesIO()
    with zipfile.ZipFile(sink, "w") as archive:
        if header is not None:
            archive.writestr(_member(_HEADER), header)
        for name, array in arrays.items():
            with archive.open(_member(f"{name}.npy"), "w") as member:
                np.save(member, np.ascontiguousarray(array), allow_pickle=False)
    return sink.getvalue()


def read_codec_file(data: bytes) -> tuple[Codec, dict[str, Any], dict[str, Array]]:
    """Returns the codec, the header and all arrays, or raises one of `DAMAGE_ERRORS`."""
    with np.load(io.BytesIO(data), allow_pickle=False) as archive:
        header = json.loads(archive[_HEADER])
        kind = scheme_named(header["scheme"]).codec if header["scheme"] in SCHEMES else None
        if kind is None or header["version"] > FORMAT_VERSION:
            raise DatasetError(
                f"the codec file (version {header['version']}, scheme {header['scheme']!r}) comes "
                "from a newer packmix; upgrade packmix"
            )
        arrays = {name: archive[name] for name in archive.files if name != _HEADER}
    codec = kind.restored({**header, **arrays, "shape": tuple(header["shape"])})
    if not (codec.is_consistent() and scheme_named(codec.scheme).takes(codec.bits)):
        raise ValueError("the parts of the codec do not fit together")
    return codec, header, arrays


def _member(name: str) -> zipfile.ZipInfo:
    member = zipfile.ZipInfo(name)
    member.create_system = 3
    return member


def _canonical(array: Array) -> Array:
    """Lays an array out row-major and little-endian, with one kind of NaN."""
    if array.dtype.kind == "f":
        array = np.where(np.isnan(array), np.nan, array)
    return np.ascontiguousarray(array, array.dtype.newbyteorder("<"))
