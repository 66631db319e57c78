"""Loaders that mix sources while they read, each in its own format and its usual fast settings.

They are slow enough that a part of each source will do, which only helps their caches.
"""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq

BATCH = 1024
COLUMNS = ["id", "label", "features"]
OFFLINE = {
    "HF_HUB_OFFLINE": "1",
    "HF_DATASETS_OFFLINE": "1",
    "HF_DATASETS_DISABLE_PROGRESS_BARS": "1",
    "HF_HUB_DISABLE_TELEMETRY": "1",
    "LITDATA_DISABLE_VERSION_CHECK": "1",
}

Readers = Iterator[tuple[str, Callable[[], Iterable[Any]]]]


class Source(NamedTuple):
    table: pa.Table
    share: float

    def rows(self) -> Iterator[dict[str, Any]]:
        vectors = self.table["features"].combine_chunks().flatten().to_numpy()
        ids, labels = (self.table[key].to_pylist() for key in ("id", "label"))
        for row in zip(ids, labels, vectors.reshape(len(ids), -1), strict=True):
            yield dict(zip(COLUMNS, row, strict=True))


def read_sources(
    files: Sequence[Path], by: Sequence[str], shares: Mapping[tuple[str, ...], float], rows: int
) -> list[Source]:
    """Reads about `rows` rows in all, from each source by its share."""
    sources = []
    for key, share in shares.items():
        folders = {f"{name}={value}" for name, value in zip(by, key, strict=True)}
        tables = [pq.ParquetFile(path).read(COLUMNS) for path in files if folders <= {*path.parts}]
        taken = pa.concat_tables(tables).slice(0, round(rows * share))
        sources.append(Source(taken.take(np.arange(taken.num_rows)), share))
    return sources


def readers(sources: Sequence[Source], folder: Path) -> Readers:
    os.environ.update(OFFLINE, HF_HOME=str(folder / "hugging-face"))
    yield from litdata_readers(sources, folder / "litdata")
    yield from hugging_face_readers(sources, folder / "datasets")
    yield from grain_readers(sources, folder / "grain")


def litdata_readers(sources: Sequence[Source], folder: Path) -> Readers:
    import litdata
    from litdata.streaming import Cache

    for index, source in enumerate(sources):
        (folder / str(index)).mkdir(parents=True)
        cache = Cache(str(folder / str(index)), chunk_bytes="64MB")
        for number, row in enumerate(source.rows()):
            cache[number] = row
        cache.done()
        cache.merge()

    def read(workers: int) -> Iterable[Any]:
        paths = (str(folder / str(index)) for index in range(len(sources)))
        combined = litdata.CombinedStreamingDataset(
            [litdata.StreamingDataset(path, shuffle=True) for path in paths],
            weights=[source.share for source in sources],
            iterate_over_all=False,
        )
        return litdata.StreamingDataLoader(combined, batch_size=BATCH, num_workers=workers)

    for workers in (0, os.cpu_count() or 1):
        yield f"LitData CombinedStreamingDataset, {workers} workers", partial(read, workers)


def hugging_face_readers(sources: Sequence[Source], folder: Path) -> Readers:
    import datasets

    stored = []
    for index, source in enumerate(sources):
        datasets.Dataset(source.table).save_to_disk(folder / str(index))
        stored.append(datasets.load_from_disk(folder / str(index)))
    shares = np.array([source.share for source in sources])
    options = {"probabilities": list(shares / shares.sum()), "seed": 0}

    streams = [part.to_iterable_dataset() for part in stored]
    streamed = datasets.interleave_datasets(streams, **options).with_format("numpy")
    yield "Hugging Face interleave_datasets, streaming", partial(streamed.iter, BATCH)
    mapped = datasets.interleave_datasets([part.shuffle(0) for part in stored], **options)
    name = "Hugging Face interleave_datasets, memory-mapped"
    yield name, partial(mapped.with_format("numpy").iter, BATCH)
    # This writes the mix out first, as packmix does, but in float32 and in one fixed order.
    rewritten = mapped.flatten_indices(cache_file_name=str(folder / "mixed.arrow"))
    name = "Hugging Face, rewritten in mixed order by flatten_indices"
    yield name, partial(rewritten.with_format("numpy").iter, BATCH)


def grain_readers(sources: Sequence[Source], folder: Path) -> Readers:
    import grain

    folder.mkdir()
    parts = []
    for index, source in enumerate(sources):
        width = len(next(source.rows())["features"])
        kind = np.dtype([("id", "i8"), ("label", "i8"), ("features", "f4", width)])
        path = folder / f"{index}.npy"
        np.save(path, np.array([tuple(row.values()) for row in source.rows()], kind))
        records = np.asarray(np.load(path, mmap_mode="r"))
        parts.append(grain.MapDataset.source(records).shuffle(index).repeat())
    mixed = grain.MapDataset.mix(parts, [source.share for source in sources])
    batches = mixed.batch(BATCH, batch_fn=lambda rows: np.fromiter(rows, kind, len(rows)))
    options = grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)
    yield "Grain MapDataset.mix, memory-mapped", partial(batches.to_iter_dataset, options)
