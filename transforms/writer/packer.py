"""Cuts a stream of written batches into segments, and packs each with a `SegmentWriter`."""

import secrets
import time
from collections import Counter
from collections.abc import Callable, Iterable

import numpy as np
import pyarrow as pa

from packmix.mixing.weights import Key
from packmix.planning.classify import Stratum
from packmix.planning.pool.segments import SEGMENT_BYTES
from packmix.planning.provenance import with_origins
from packmix.schemas.reserved import ROW, SOURCE, SPLIT
from packmix.schemas.stored.segment import WrittenRows
from packmix.sources.fragments import BATCH_BYTES
from packmix.storage.builds.segments import read_records

from ..segment_writer import SegmentWriter
from . import held
from .intake import Rows
from .shared import SharedPool

# Once packed. Rows come in order and are shuffled only within a segment, so it is as large as
# memory allows. That also keeps its sample of unpacked rows a small share of it.
PACKED_BYTES = 128 << 20
# Bounds the work that a kill can lose, however slowly the rows come.
COMMIT_SECONDS = 600.0
_MOST_FILE_ROWS = 1 << 24
_MOST_JOINED_BATCHES = 256


class StreamPacker:
    """Holds the first rows for the fit, and packs the rest as they come.

    Args:
        token: Starts the names of its segments.
        next_seed: Gives the seed of the segment that begins now.
        on_commit: Gets each finished segment, and the written rows that it was made of.
    """

    def __init__(
        self,
        pool: SharedPool,
        token: str,
        next_seed: Callable[[], int],
        on_commit: Callable[[str, int], None],
    ) -> None:
        self._pool, self._token = pool, token
        self._next_seed, self._on_commit = next_seed, on_commit
        self._begin()

    def _begin(self) -> None:
        self._name = self._token + secrets.token_hex(8)
        self._segment: _OpenSegment | None = None
        self._held: list[Rows] = []
        self._rows = self._held_bytes = 0
        self._began = 0.0

    def add(self, rows: Rows) -> None:
        self._began = self._began or time.monotonic()
        self._rows += rows.given.num_rows
        self._held.append(rows)
        self._held_bytes += rows.bytes
        is_full = self._held_bytes >= held.HELD_BYTES
        if is_full:
            held.fit_if_enough(self._pool, self._held, is_last=False)
        if self._pool.codecs is not None:
            is_full = self._pack().packed_bytes >= PACKED_BYTES
        if is_full or time.monotonic() - self._began >= COMMIT_SECONDS:
            self.commit()

    def commit(self) -> None:
        if not self._rows:
            return
        if held.fit_if_enough(self._pool, self._held, is_last=False) is None:
            held.write_held(self._pool, self._name, self._next_seed(), self._held)
        else:
            self._pack().commit()
        self._on_commit(self._name, self._rows)
        self._begin()

    def _pack(self) -> "_OpenSegment":
        self._segment = self._segment or _OpenSegment(self._pool, self._name, self._next_seed())
        self._held.reverse()
        while self._held:
            self._segment.add(self._held.pop())
        self._held_bytes = 0
        return self._segment


def pack_held(pool: SharedPool, segments: Iterable[held.HeldSegment]) -> None:
    """Packs held segments under their own names. Any number of writers may do so at once."""
    for segment in segments:
        held.fit_if_enough(pool, (), is_last=True)
        if next(read_records(pool.output, [segment.name])) is None:
            try:
                seed, batches = held.read_held(pool, segment)
            except FileNotFoundError:
                continue
            packed = _OpenSegment(pool, segment.name, seed)
            for rows in batches:
                packed.add(rows)
            packed.commit()
        segment.file.delete()


class _OpenSegment:
    """Numbers splits, sources and rows as it meets them, and counts what a plan would have."""

    def __init__(self, pool: SharedPool, name: str, seed: int) -> None:
        self._splits: list[str] = []
        self._sources: dict[Key, int] = {}
        self._writer = SegmentWriter(
            pool.pool_layout, name, self._splits, seed, _MOST_FILE_ROWS, SEGMENT_BYTES
        )
        self._counts: dict[Stratum, tuple[int, tuple[float, ...]]] = {}
        self._column_bytes: Counter[str] = Counter()
        # Small batches are packed together.
        self._waiting: list[pa.RecordBatch] = []
        self._origins: list[tuple[str, int]] = []
        self._rows = self._waiting_bytes = self._flushed_bytes = 0

    @property
    def packed_bytes(self) -> int:
        return self._flushed_bytes + self._writer.added_bytes

    def add(self, rows: Rows) -> None:
        for stratum, count, sums in rows.counts:
            before, totals = self._counts.get(stratum, (0, (0.0,) * len(sums)))
            self._counts[stratum] = before + count, tuple(np.add(totals, sums).tolist())
        for batch, codes, strata in rows.parts:
            numbers = np.zeros((2, len(strata)), np.int32)
            for at in np.unique(codes).tolist():
                numbers[:, at] = self._number(strata[at])
            split, source = numbers[:, codes]
            places = np.arange(self._rows, self._rows + batch.num_rows)
            self._rows += batch.num_rows
            for name, column in ((SPLIT, split), (SOURCE, source), (ROW, places)):
                batch = batch.append_column(name, pa.array(column))
            self._waiting.append(batch)
            self._origins.append((rows.origin, batch.num_rows))
            self._waiting_bytes += batch.nbytes
            if 2 * self._waiting_bytes >= BATCH_BYTES or len(self._waiting) >= _MOST_JOINED_BATCHES:
                self._pack()

    def commit(self) -> None:
        self._pack()
        counts = [[stratum, *each] for stratum, each in self._counts.items()]
        written = WrittenRows(counts=counts, column_bytes=self._column_bytes)
        self._writer.commit(list(self._sources), written)

    def _number(self, stratum: Stratum) -> tuple[int, int]:
        if (split := str(stratum.split)) not in self._splits:
            self._splits.append(split)
        return self._splits.index(split), self._sources.setdefault(stratum.key, len(self._sources))

    def _pack(self) -> None:
        if not (waiting := self._waiting):
            return
        batch = waiting[0] if len(waiting) == 1 else pa.concat_batches(waiting)
        self._column_bytes.update({name: batch[name].nbytes for name in batch.schema.names[:-3]})
        self._writer.add(with_origins(batch, self._origins))
        self._waiting, self._origins, self._waiting_bytes = [], [], 0
        # One written batch is never divided between segments, but it may be between files.
        if self._writer.added_bytes >= 2 * PACKED_BYTES:
            self._flushed_bytes += self._writer.added_bytes
            self._writer.flush()
