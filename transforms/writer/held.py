"""Rows that come before there are codecs: fitting on them, and storing them until then.

A rank that ends early has too few rows to fit on, and waits for no other. So it commits them
unpacked, as a *held* segment, which whoever publishes packs.
"""

import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

import numpy as np
import pyarrow as pa

from packmix.kernels.splitmix import combine
from packmix.mixing.hashing import named_key
from packmix.planning.stored_codecs import Codecs
from packmix.quantize.fitting.fit import fit_group
from packmix.quantize.fitting.statistics import GroupStatistics
from packmix.schemas.errors import DatasetError
from packmix.schemas.notices import check_harm
from packmix.schemas.stored.metadata import SEGMENTS_FOLDER
from packmix.storage.builds.files import sealed, unsealed
from packmix.storage.builds.segments import segment_of
from packmix.storage.builds.writers import rank_states
from packmix.storage.filesystems.location import Location

from .intake import Rows, take_in
from .shared import SharedPool

# The unpacked rows that a writer holds in memory for the fit.
HELD_BYTES = 256 << 20
_SUFFIX = ".held"


class HeldSegment(NamedTuple):
    name: str
    file: Location
    train_bytes: int


def write_held(pool: SharedPool, name: str, seed: int, batches: Sequence[Rows]) -> None:
    about = json.dumps({"seed": seed, "origin": batches[0].origin})
    sink = pa.BufferOutputStream()
    with pa.ipc.new_stream(sink, pool.layout.schema.with_metadata({"packmix": about})) as stream:
        for rows in batches:
            stream.write_batch(rows.given)
    # A listing then tells whether there is enough to fit on.
    size = sum(rows.train_bytes for rows in batches)
    file = pool.output / SEGMENTS_FOLDER / f"{name}-{size:016x}{_SUFFIX}"
    file.write(sealed(name, sink.getvalue()))


def held_segments(output: Location) -> dict[str, HeldSegment]:
    found = {}
    for file in (output / SEGMENTS_FOLDER).list():
        path = output.relative(file.uri)
        if path.endswith(_SUFFIX) and (name := segment_of(path)):
            size = int(path.removesuffix(_SUFFIX).rpartition("-")[2], 16)
            found[name] = HeldSegment(name, output / path, size)
    return found


def read_held(pool: SharedPool, segment: HeldSegment) -> tuple[int, Iterator[Rows]]:
    """Returns its seed and its rows. Raises FileNotFoundError if another writer has packed it."""
    if (body := unsealed(segment.name, segment.file.read())) is None:
        raise DatasetError(f"{segment.file} is damaged; restore it, or write with overwrite=True")
    stream = pa.ipc.open_stream(body)
    about = json.loads(stream.schema.metadata[b"packmix"])

    def origin(_: int) -> str:
        return f"{about['origin']}, or one soon after it"

    batches = (batch.replace_schema_metadata() for batch in stream)
    return about["seed"], (take_in(each, pool.layout, pool.codecs, origin) for each in batches)


def fit_if_enough(pool: SharedPool, own: Sequence[Rows], *, is_last: bool) -> Codecs | None:
    """Returns the pool's codecs, fitting them if these rows and the held ones are enough."""
    if (codecs := pool.find_codecs()) is not None:
        return codecs
    held, size, chosen = held_segments(pool.output), sum(rows.train_bytes for rows in own), []
    ranks = [state for state in rank_states(pool.output) if state.scope == pool.scope]
    # Each rank's in turn. A pipeline's segments are in no state until its end.
    names = itertools.chain(*itertools.zip_longest(*(state.segments for state in ranks)))
    begun = tuple(state.token for state in ranks if not state.is_closed)
    for name in dict.fromkeys([*names, *(name for name in held if name.startswith(begun))]):
        if name in held and size < 2 * HELD_BYTES:
            chosen.append(held[name])
            size += held[name].train_bytes
    if 2 * size < HELD_BYTES and not is_last:
        return None
    try:
        others = (rows for segment in chosen for rows in read_held(pool, segment)[1])
        fitted = _fit(pool, itertools.chain(own, others))
    except FileNotFoundError:
        return fit_if_enough(pool, own, is_last=is_last)
    check_harm((notice for each in fitted.values() for notice in each.notices), pool.job.accept)
    return pool.offer_codecs(fitted)


def _fit(pool: SharedPool, batches: Iterable[Rows]) -> Codecs:
    gathered = [GroupStatistics(group) for group in pool.layout.columns.groups]
    splits, seed, seen = {pool.job.train_split: 0}, named_key(pool.job.seed, "fit"), 0
    for rows in batches:

        def origin(_: int, where: str = rows.origin) -> str:
            return where

        for batch, codes, strata in rows.parts:
            numbers = [splits.setdefault(str(stratum.split), len(splits)) for stratum in strata]
            split = np.array(numbers)[codes]
            keys = combine(seed, np.arange(seen, seen := seen + batch.num_rows))
            is_train = split == 0
            train = batch if is_train.all() else batch.filter(is_train)
            for statistics in gathered:
                statistics.add(train, keys[is_train], origin)
                if statistics.group.searches_bits and not is_train.all():
                    others = batch.filter(~is_train), split[~is_train], keys[~is_train]
                    statistics.add_other_splits(*others, origin)
    return {statistics.group.name: fit_group(statistics) for statistics in gathered}
