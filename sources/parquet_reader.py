"""Reads row groups of a Parquet file in bounded batches, with the types that the file has."""

import functools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

from ..storage.location import FileEntry, Location
from .arrow_types import loosened
from .footer import (
    changed,
    check_unchanged,
    open_file,
    open_reader,
    parse_footer,
    read_footer,
    with_arrow_schema,
    with_raw_int96,
)
from .layout import Layout, layout_of
from .scan import BATCH_BYTES, PIECE_BYTES

# Past this many bytes, a mean says too little about the size of any one stretch of rows.
_UNEVEN_BYTES = 4 * PIECE_BYTES
_UNEVEN_STEP_ROWS = 128


class Decoding(NamedTuple):
    """What the scan learnt about how to decode a file."""

    footer_digest: int
    # Columns whose fixed-size lists hold a null row, which pyarrow reads only as plain lists.
    loose: tuple[str, ...] = ()
    # Columns with INT96 values, which are read raw.
    int96: tuple[str, ...] = ()


class Prepared(NamedTuple):
    metadata: pq.FileMetaData
    layout: Layout


@dataclass(frozen=True)
class _Footer:
    decoding: Decoding
    data: bytes = field(compare=False)


def footer_digest(footer: bytes) -> int:
    return xxhash.xxh3_64_intdigest(footer)


def prepare(footer: bytes, decoding: Decoding) -> Prepared:
    """Parses a footer, edited so that dictionaries come decoded and `decoding` is followed."""
    if decoding.int96:
        footer = with_raw_int96(footer)
    parsed = parse_footer(footer)
    layout = layout_of(parsed.schema_arrow)
    if layout.has_dictionaries or decoding.loose:
        wanted = pa.schema(
            column.with_type(loosened(column.type)) if column.name in decoding.loose else column
            for column in layout.decoded
        )
        parsed = parse_footer(with_arrow_schema(footer, parsed.metadata, wanted))
    return Prepared(parsed.metadata, layout)


# Consecutive pieces of a file share its footer, which is slow to parse if it is wide.
@functools.lru_cache(maxsize=4)
def _prepare_cached(footer: _Footer) -> Prepared:
    return prepare(footer.data, footer.decoding)


def read_row_groups(
    file: FileEntry, decoding: Decoding, groups: range, columns: Sequence[str], decoded_bytes: int
) -> Iterator[pa.RecordBatch]:
    """Yields those of `columns` that the file has. Each batch is from the file as it was listed."""
    with open_file(file) as source:
        footer = read_footer(source, file)
        if footer_digest(footer) != decoding.footer_digest:
            raise changed(file)
        prepared = _prepare_cached(_Footer(decoding, footer))
        remote = not Location(file.uri).is_local
        for batch in read_batches(source, prepared, groups, columns, decoded_bytes, remote):
            check_unchanged(file)
            yield batch


def read_batches(
    source: pa.NativeFile,
    prepared: Prepared,
    groups: Sequence[int],
    columns: Sequence[str],
    decoded_bytes: float,
    remote: bool = False,
) -> Iterator[pa.RecordBatch]:
    metadata, layout = prepared
    counts = {group: metadata.row_group(group).num_rows for group in groups}
    rows = sum(counts.values())
    batch_rows = max(1, min(rows, int(rows * BATCH_BYTES / max(decoded_bytes, 1))))
    positions = {layout.position[name] for name in columns if name in layout.position}
    if not positions:
        for start in range(0, rows, batch_rows):
            yield pa.record_batch([pa.nulls(min(batch_rows, rows - start))], [""]).select([])
        return
    numbers = [number for column in sorted(positions) for number in layout.leaf_numbers[column]]
    uneven = decoded_bytes > _UNEVEN_BYTES and any(
        leaf.column in positions and None in (leaf.value_bytes, leaf.per_row)
        for leaf in layout.varying
    )
    buffer_bytes = 0
    if decoded_bytes > PIECE_BYTES:
        buffer_bytes = min(PIECE_BYTES // len(numbers), BATCH_BYTES if remote else 1 << 20)
    reader = open_reader(source, metadata, buffer_bytes, coalesce=remote)
    step = min(batch_rows, _UNEVEN_STEP_ROWS) if uneven else batch_rows
    batches = reader.iter_batches(step, [g for g in groups if counts[g]], numbers, False)
    yield from _gather(batches) if step < batch_rows else batches


def _gather(batches: Iterator[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
    held: list[pa.RecordBatch] = []
    held_bytes = 0
    for batch in batches:
        size = batch.get_total_buffer_size()
        if held and held_bytes + size > BATCH_BYTES:
            yield pa.concat_batches(held) if len(held) > 1 else held[0]
            held, held_bytes = [], 0
        held.append(batch)
        held_bytes += size
    if held:
        yield pa.concat_batches(held) if len(held) > 1 else held[0]
