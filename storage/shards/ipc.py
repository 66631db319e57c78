"""One Arrow batch as bytes: compressed for small tables of integers, and plain for any other."""

from collections.abc import Mapping

import numpy as np
import numpy.typing as npt
import pyarrow as pa


def encode_columns(columns: Mapping[str, object]) -> bytes:
    batch, sink = pa.record_batch(columns), pa.BufferOutputStream()
    options = pa.ipc.IpcWriteOptions(compression="zstd", use_threads=False)
    with pa.ipc.new_stream(sink, batch.schema, options=options) as writer:
        writer.write_batch(batch)
    return bytes(sink.getvalue())


def decode_columns(data: bytes) -> pa.RecordBatch:
    options = pa.ipc.IpcReadOptions(use_threads=False)
    return pa.ipc.open_stream(data, options=options).read_next_batch()


def view_int64(array: pa.Array) -> npt.NDArray[np.int64]:
    # Arrow's own `to_numpy` would import pandas.
    return np.frombuffer(array.buffers()[1], np.int64, len(array), 8 * array.offset)


def serialize(batch: pa.RecordBatch) -> pa.Buffer:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema) as writer:
        writer.write_batch(batch)
    return sink.getvalue()


def deserialize(data: bytes | pa.Buffer) -> pa.RecordBatch:
    return pa.ipc.open_stream(data).read_next_batch()
