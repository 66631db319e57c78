"""Writes small inputs, and reads them through the listing, the scan and the reader."""

import pickle

import pyarrow as pa
import pyarrow.parquet as pq

from packmix.schemas.job import InputSpec
from packmix.sources.formats import scan_input
from packmix.sources.listing import list_input


def write(path, table=None, **options):
    path.parent.mkdir(parents=True, exist_ok=True)
    pq.write_table(pa.table({"x": [1]} if table is None else table), path, **options)
    return path


def listing(given, output="/no/such/output", **settings):
    if isinstance(given, dict):
        tables = {name: t if isinstance(t, dict) else str(t) for name, t in given.items()}
        spec = InputSpec(sources=tables, **settings)
    else:
        paths = given if isinstance(given, list) else [given]
        spec = InputSpec(path=[str(path) for path in paths], **settings)
    return list_input(spec, str(output))


def scan(given, **settings):
    return scan_input(listing(given, **settings))


def batches(scanned, columns=None):
    columns = scanned.schema.names if columns is None else columns
    scanned.check_columns(columns)
    reader, pieces = pickle.loads(pickle.dumps((scanned.reader, scanned.pieces)))
    for piece in pieces:
        for batch in reader.read(piece, columns):
            batch.validate(full=True)
            yield batch


def read(given, columns=None, **settings):
    return pa.Table.from_batches(batches(scan(given, **settings), columns))


def rows(given, columns=None, **settings):
    return read(given, columns, **settings).to_pylist()
