"""The shard file: plain Parquet whose footer holds a checksum of each column chunk."""

import base64
import json
from collections.abc import Mapping
from typing import NamedTuple

import pyarrow as pa
import pyarrow.parquet as pq
import xxhash

# Footer keys. Checksums are 16 hex digits of XXH3-64 each, by row group and then by leaf column.
CHECKSUMS_KEY = b"packmix.checksums"
CODECS_KEY = b"packmix.codecs"
CHECKSUM_DIGITS = 16


class EncodedShard(NamedTuple):
    data: memoryview
    footer_bytes: int
    footer_xxh3: str


def checksum(data: bytes | memoryview | pa.Buffer) -> str:
    return xxhash.xxh3_64_hexdigest(data)


def chunk_range(chunk: pq.ColumnChunkMetaData) -> tuple[int, int]:
    """Returns the offset and length of a column chunk."""
    start = chunk.dictionary_page_offset if chunk.has_dictionary_page else chunk.data_page_offset
    return start, chunk.total_compressed_size


def encode_shard(
    table: pa.Table,
    row_group_rows: int,
    codec_fingerprints: Mapping[str, str],
    read_as: pa.Schema | None = None,
) -> EncodedShard:
    """Encodes a shard. The same rows give the same bytes, however the table is chunked.

    `read_as` is the schema that Arrow readers get. It may make dictionaries of plain columns,
    which Parquet stores alike.
    """
    leaves = _leaf_columns(table.schema)
    paths = [leaf.path for leaf in leaves]
    # Codes do not compress, and a dictionary of numbers costs more time than it saves space.
    compression = {path: "none" if path in codec_fingerprints else "zstd" for path in paths}
    text = [leaf.path for leaf in leaves if leaf.logical_type.type == "STRING"]
    starts = range(0, table.num_rows, row_group_rows)
    # Offsets are known only once the footer is written, so checksums overwrite a placeholder.
    placeholder = b"?" * (CHECKSUM_DIGITS * len(starts) * len(leaves))
    sink = pa.BufferOutputStream()
    options = {"compression": compression, "use_dictionary": text, "write_statistics": False}
    with pq.ParquetWriter(sink, table.schema, **options) as writer:
        for start in starts:
            writer.write_table(table.slice(start, row_group_rows).combine_chunks(), row_group_rows)
        codecs = json.dumps(dict(codec_fingerprints), sort_keys=True)
        writer.add_key_value_metadata({CHECKSUMS_KEY: placeholder, CODECS_KEY: codecs})
        if read_as is not None and read_as != table.schema:
            writer.add_key_value_metadata({b"ARROW:schema": base64.b64encode(read_as.serialize())})
    buffer = sink.getvalue()
    footer = pq.read_metadata(pa.BufferReader(buffer))
    data = memoryview(buffer).cast("B")
    ranges = (
        chunk_range(footer.row_group(group).column(leaf))
        for group in range(len(starts))
        for leaf in range(len(leaves))
    )
    checksums = "".join(checksum(data[start : start + size]) for start, size in ranges).encode()
    footer_bytes = footer.serialized_size + 8
    tail = data[-footer_bytes:]
    at = bytes(tail).index(placeholder, bytes(tail).rindex(CHECKSUMS_KEY))
    tail[at : at + len(checksums)] = checksums
    return EncodedShard(data, footer_bytes, checksum(tail))


def _leaf_columns(schema: pa.Schema) -> list[pq.ColumnSchema]:
    sink = pa.BufferOutputStream()
    pq.ParquetWriter(sink, schema).close()
    return list(pq.read_metadata(pa.BufferReader(sink.getvalue())).schema)
