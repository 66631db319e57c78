"""Files from other writers load with the values that pyarrow finds in their shards."""

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

import packmix
from tests.helpers import read_split


def loaded_rows(batch, name):
    """Undoes padding, and gives Python values."""
    rows = list(batch[name])
    if f"{name}_length" in batch:
        rows = [row[:n] for row, n in zip(rows, batch[f"{name}_length"], strict=True)]
    valid = batch.get(f"{name}_valid", [True] * len(rows))
    return [row if is_valid else None for row, is_valid in zip(rows, valid, strict=True)]


def plain(value):
    """Spells every kind of missing value as None."""
    if isinstance(value, np.ndarray | list):
        return [plain(item) for item in value]
    if isinstance(value, np.datetime64 | np.timedelta64):
        return None if np.isnat(value) else int(value.astype(np.int64))
    return None if isinstance(value, float | np.floating) and np.isnan(value) else value


def test_every_wild_file_loads_as_it_is_stored(shared, tmp_path):
    unreadable = {"issue97.parquet", "polars_null_embeddings.parquet"}
    paths = [p for p in sorted(shared.glob("parquet-wild/*/*.parq*")) if p.name not in unreadable]
    assert len(paths) > 20
    for index, path in enumerate(paths):
        output = tmp_path / str(index)
        packmix.build({"input": path, "output": output, "split": "none", "mix": "none"})
        stored = read_split(output).drop_columns("_packmix_source")
        assert stored.num_rows == pq.read_table(path).num_rows
        (batch,) = packmix.open(output).batches(batch_size=stored.num_rows)
        for name, column in zip(stored.column_names, stored.columns, strict=True):
            if pa.types.is_temporal(column.type):
                column = column.cast(f"int{column.type.bit_width}")
            assert plain(loaded_rows(batch, name)) == plain(column.to_pylist()), (path.name, name)
