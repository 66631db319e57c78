"""A pool's record of one segment. It is written after the segment's files, and so commits them."""

from typing import Any

from .column_facts import ColumnFacts
from .metadata import Notice, ShardInfo
from .record import FileInfo, Record


class TallyRecord(Record):
    """One packed group's exact counts, as `ValueCounts` has them."""

    strata: list[int]
    by_stratum: list[list[int]]
    # By split: little-endian int64, deflated, in base 64. Older records, never summed, lack it.
    feature_counts: dict[int, str] = {}
    # By split, the lowest priority among the large rows of the segment's sample.
    least_priorities: dict[int, float] = {}


class WrittenRows(Record):
    """What a writer was given for a segment. A build from files learns this by planning."""

    # Each `StratumCount`, as JSON values.
    counts: list[Any]
    # Before packing.
    column_bytes: dict[str, int]
    # What was found as its codecs were chosen.
    notices: tuple[Notice, ...] = ()


class SegmentRecord(Record):
    """Splits and sources are numbered by their places in `splits` and `keys`."""

    splits: tuple[str, ...]
    keys: tuple[tuple[str | None, ...], ...]
    # By split.
    shards: tuple[tuple[ShardInfo, ...], ...]
    # An Arrow IPC message, in base 64.
    arrow_schema: str
    column_facts: dict[str, ColumnFacts]
    # As in `PoolInfo`.
    source_bytes: tuple[int, ...]
    column_bytes: dict[str, int]
    tallies: dict[str, TallyRecord]
    sample: FileInfo | None
    # The fingerprint of the codec that packed each group.
    codecs: dict[str, str] = {}
    # The groups whose train rows seem not to fit that codec, and how badly.
    misfit: dict[str, float] = {}
    written: WrittenRows | None = None

    def all_files(self) -> list[FileInfo]:
        shards = [shard for split in self.shards for shard in split]
        return [*shards, *filter(None, [self.sample, *(shard.lengths for shard in shards)])]
