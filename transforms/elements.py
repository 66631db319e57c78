"""What the transforms take and give: record batches, in the global window."""

from collections.abc import Iterable
from typing import Any

import apache_beam as beam
import pyarrow as pa

from packmix.schemas.errors import JobError
from packmix.storage.shards.ipc import deserialize, serialize


class _AnyBatch(type):
    def __instancecheck__(cls, value: Any) -> bool:
        return isinstance(value, pa.RecordBatch)


class BatchHint(pa.RecordBatch, metaclass=_AnyBatch):
    """The type hint of packmix's record batches.

    Beam has one table of coders, so a coder for `pa.RecordBatch` itself would also reach the
    other pipelines of a process that only calls `packmix.build`.
    """


def as_batches(
    elements: beam.PCollection[Any], transform: beam.PTransform
) -> beam.PCollection[Any]:
    """Checks a transform's input, and cuts any tables in it into their batches."""
    check_batch_job(elements, transform)
    if elements.element_type is BatchHint:
        return elements
    cut = beam.FlatMap(_batches_of, type(transform).__name__).with_output_types(BatchHint)
    return elements | "Batches" >> cut


def check_batch_job(elements: beam.PCollection[Any], transform: beam.PTransform) -> None:
    name = type(transform).__name__
    if not elements.is_bounded:
        raise JobError(f"{name} needs all of its input, and this is unbounded; read a bounded one")
    if not elements.windowing.is_default():
        raise JobError(
            f"{name} needs all of its input at once, and this is windowed by "
            f"{type(elements.windowing.windowfn).__name__} or has a trigger; apply "
            "beam.WindowInto(beam.window.GlobalWindows()) first"
        )


def _batches_of(element: Any, transform: str) -> Iterable[Any]:
    if isinstance(element, pa.Table):
        return list(element.to_batches())
    if isinstance(element, pa.RecordBatch):
        return [element]
    raise JobError(
        f"{transform} takes pyarrow record batches or tables, and got a {type(element).__name__}; "
        "read with ReadBatches, or with Beam's ReadFromParquetBatched"
    )


class _BatchCoder(beam.coders.Coder):
    """Moves batches as Arrow IPC. Pickle would send the whole of a sliced batch's buffers."""

    def encode(self, value: pa.RecordBatch) -> bytes:
        return bytes(serialize(value))

    def decode(self, encoded: bytes) -> pa.RecordBatch:
        return deserialize(encoded)

    def estimate_size(self, value: pa.RecordBatch) -> int:
        # Beam samples sizes between fused steps, and by default encodes the batch to do so.
        return int(value.get_total_buffer_size())

    def to_type_hint(self) -> type:
        return BatchHint


beam.coders.registry.register_coder(BatchHint, _BatchCoder)


def code_all_batches() -> None:
    """For a program that uses the transforms, and so has steps of its own on record batches."""
    beam.coders.registry.register_coder(pa.RecordBatch, _BatchCoder)
