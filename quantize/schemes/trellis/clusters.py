"""Centres for a sample's rows, in a few partitions whose residuals may share a basis."""

from dataclasses import dataclass, replace
from typing import Self

import numpy as np

from packmix.kernels.arrays import (
    Array,
    Bools,
    Counts,
    Doubles,
    Floats,
    as_float32,
    slices,
    squared_lengths,
)

from ...progress import report

# A centre of fewer rows than this would overfit them.
_LEAST_ROWS = 4
_PARTITION_ROUNDS = 12
_CENTRE_ROUNDS = 5
_JOINT_ROUNDS = 2
_SEEDING_ROWS = 4096
_SEED_TRIALS = 4
# Rows are nearly equal if their squared distance is under this share of a squared length.
_CLOSE = 0.05
_MOST_TIGHT = 3


@dataclass(frozen=True)
class Clusters:
    centres: Floats
    # Each centre's partition, numbered from 0 with no gaps.
    partitions: Counts
    # The features by which a row's centre is chosen, unless it is by all of them.
    features: Array | None = None

    @classmethod
    def single(cls, rows: Floats) -> Self:
        mean = as_float32(rows.mean(axis=0, dtype=np.float64))[None]
        return cls(mean, np.zeros(1, np.int64))

    @classmethod
    def fit(cls, rows: Floats, partitions: int, centres: int, most_features: int) -> Self:
        """Runs k-means for the partitions, and then within each. The rows are in random order."""
        if rows.shape[1] > most_features:
            features = _most_varied(rows[: _SEEDING_ROWS // 4], most_features)
            few = rows.take(features, axis=1)
            found = cls.fit(few, partitions, centres, most_features)
            return found._at_means(rows, nearest_centres(few, found.centres), features)
        owners = nearest_centres(rows, _k_means(rows, partitions, _PARTITION_ROUNDS))
        sizes = np.bincount(owners)
        sizes = sizes[present := np.flatnonzero(sizes)]
        # Each partition has one centre, and the rest go by size.
        counts = 1 + np.diff(np.cumsum([0, *sizes]) * (centres - len(sizes)) // len(rows))
        parts = [
            _k_means(rows[owners == partition], count, _CENTRE_ROUNDS)
            for partition, count in zip(present, counts.tolist(), strict=True)
        ]
        found = cls(np.concatenate(parts), np.repeat(present, [len(part) for part in parts]))
        for _ in range(_JOINT_ROUNDS):
            found = found.moved_to(rows)
        return found

    def moved_to(self, rows: Floats) -> Self:
        """Moves each centre to the mean of the rows that are nearest to it."""
        return self._at_means(rows, self._nearest(rows), self.features)

    @property
    def bits(self) -> int:
        return (len(self.centres) - 1).bit_length()

    def including(self, centres: Floats, most_features: int) -> Self:
        """Adds these centres, each in the place of one that lies next to it, if there is any."""
        if not len(centres):
            return self
        own, partitions, features = self.centres.copy(), self.partitions, self.features
        nearest = nearest_centres(centres, own)
        is_new = ~_are_close(centres, own[nearest])
        own[nearest[~is_new]] = centres[~is_new]
        own = np.concatenate([own, centres[is_new]])
        if features is None and own.shape[1] > most_features:
            features = _most_varied(own, most_features)
        return type(self)(own, np.append(partitions, partitions[nearest[is_new]]), features)

    def unpartitioned(self) -> Self:
        return replace(self, partitions=np.zeros_like(self.partitions))

    def residuals(self, rows: Floats, features: Counts | None = None) -> list[Floats]:
        """Returns each partition's rows, less their centres, at all features or at some."""
        nearest, found = self._nearest(rows), []
        for partition in range(self.partitions.max() + 1):
            members = np.flatnonzero(self.partitions[nearest] == partition)
            own = rows[members]
            for part in slices(len(own), 256):
                own[part] -= self.centres[nearest[members[part]]]
            is_whole = features is None or len(features) == own.shape[1]
            found.append(own if is_whole else own[:, features])
        return found

    def _nearest(self, rows: Floats) -> Counts:
        if self.features is None:
            return nearest_centres(rows, self.centres)
        return nearest_centres(*(each.take(self.features, axis=1) for each in (rows, self.centres)))

    def _at_means(self, rows: Floats, owners: Counts, features: Array | None) -> Self:
        kept, means = _means(rows, owners)
        partitions = np.unique(self.partitions[kept], return_inverse=True)[1]
        return type(self)(as_float32(means), partitions, features)


def nearest_centres(rows: Floats, centres: Floats) -> Counts:
    report()
    half_norms = np.square(centres).sum(axis=1) / 2
    nearest = np.empty(len(rows), np.int64)
    for part in slices(len(rows), 1024):
        closeness = rows[part] @ centres.T
        closeness -= half_norms
        nearest[part] = closeness.argmax(axis=1)
    return nearest


def tight_centres(rows: Floats, least_rows: int) -> Floats:
    """Returns the means of the largest few groups of rows that are nearly equal."""
    means = list[Doubles]()
    is_close = np.array([_are_close(rows, row) for row in rows]).reshape(len(rows), len(rows))
    while len(means) < _MOST_TIGHT and is_close.sum(axis=1).max(initial=0) >= least_rows:
        members = is_close[is_close.sum(axis=1).argmax()].copy()
        means.append(rows[members].mean(axis=0, dtype=np.float64))
        is_close[members] = is_close[:, members] = False
    return as_float32(np.reshape(means, (-1, rows.shape[1])))


def _are_close(rows: Floats, others: Floats) -> Bools:
    return np.asarray(squared_lengths(rows - others) <= _CLOSE * squared_lengths(rows))


def _most_varied(rows: Floats, count: int) -> Array:
    return np.sort(np.argsort(-rows.var(axis=0), kind="stable")[:count]).astype(np.int32)


def _k_means(rows: Floats, count: int, rounds: int) -> Floats:
    centres = _seeds(rows[:_SEEDING_ROWS], count)
    for _ in range(rounds):
        centres = as_float32(_means(rows, nearest_centres(rows, centres))[1])
    return centres


def _seeds(rows: Floats, count: int) -> Floats:
    """Greedy k-means++: each seed is the best of a few rows drawn by their distance."""
    rng = np.random.default_rng(0)
    norms = np.square(rows).sum(axis=1)

    def distances(chosen: Counts) -> Floats:
        return as_float32(np.maximum(norms[chosen, None] + norms - 2 * rows[chosen] @ rows.T, 0))

    seeds = [0]
    least = distances(np.array(seeds))[0]
    while len(seeds) < count and least.any():
        # By distance and not its square, so that lone outliers do not take every seed.
        reach = np.cumsum(np.sqrt(least), dtype=np.float64)
        trials = np.searchsorted(reach, rng.random(_SEED_TRIALS) * reach[-1])
        after = np.minimum(distances(trials), least)
        best = np.sqrt(after).sum(axis=1).argmin()
        seeds.append(int(trials[best]))
        least = after[best]
    return rows[seeds]


def _means(rows: Floats, owners: Counts) -> tuple[Counts, Doubles]:
    """Returns the owners that have enough rows, and their means; or else the mean of all."""
    counts = np.bincount(owners)
    if counts.max() < _LEAST_ROWS:
        return owners[:1], rows.mean(axis=0, dtype=np.float64)[None]
    kept = np.flatnonzero(counts >= _LEAST_ROWS)
    members = np.split(np.argsort(owners, kind="stable"), np.cumsum(counts))
    return kept, np.stack([rows[members[own]].mean(axis=0, dtype=np.float64) for own in kept])
