"""Moves record batches as Arrow IPC. Pickle would send the whole of a sliced batch's buffers."""

import apache_beam as beam
import pyarrow as pa


def serialize(batch: pa.RecordBatch) -> pa.Buffer:
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, batch.schema) as writer:
        writer.write_batch(batch)
    return sink.getvalue()


def deserialize(data: bytes | pa.Buffer) -> pa.RecordBatch:
    return pa.ipc.open_stream(data).read_next_batch()


class RecordBatchCoder(beam.coders.Coder):
    def encode(self, value: pa.RecordBatch) -> bytes:
        return bytes(serialize(value))

    def decode(self, encoded: bytes) -> pa.RecordBatch:
        return deserialize(encoded)

    def estimate_size(self, value: pa.RecordBatch) -> int:
        # Beam samples sizes between fused steps, and by default encodes the batch to do so.
        return int(value.get_total_buffer_size())

    def to_type_hint(self) -> type:
        return pa.RecordBatch  # type: ignore[no-any-return]


beam.coders.registry.register_coder(pa.RecordBatch, RecordBatchCoder)
