"""Chooses what the report shows, so that the page stays short however large the build is."""

import math
from collections import defaultdict
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from typing import NamedTuple, TypeVar

import numpy as np

from ..schemas.metadata import FeatureInfo, Metadata, SourceInfo
from ..schemas.quality import FeatureQuality, Loss, QualityReport, SplitQuality, ValueLoss
from .report_charts import Chart, cumulative, histogram, share_scatter

L = TypeVar("L", bound=Loss)

_CHARTED_SOURCES = 25
_LISTED_SOURCES = 2_000
_WORST_LISTED = 8
_PLOTS_IN_A_ROW = 3
_DETAILED_SPLITS = 8


class SplitSize(NamedTuple):
    name: str
    rows: int
    shards: int
    bytes: int


@dataclass(frozen=True)
class Size:
    splits: list[SplitSize]
    rows: int
    bytes: int
    row_bytes_before: float
    row_bytes_after: float


class Share(NamedTuple):
    """One source, or several added up."""

    name: str
    rows: int
    written: int
    left_out: int
    natural: float
    target: float
    achieved: float

    @property
    def passes(self) -> float | None:
        return self.written / self.rows if self.rows else None


@dataclass(frozen=True)
class Mix:
    # The largest sources, and then the rest as one.
    charted: list[Share]
    # Totals for each value of the first `by` column, if there are more columns.
    first_level: list[Share]
    # Only when there are too many sources to chart one by one.
    listed: list[Share]
    scatter: Chart | None


class Plot(NamedTuple):
    name: str
    note: str
    loss: ValueLoss | None
    charts: list[Chart]


@dataclass(frozen=True)
class SplitDetail:
    name: str
    loss: SplitQuality
    worst_features: list[ValueLoss]
    worst_sources: list[Loss]
    plots: list[Plot]
    drifted: list[ValueLoss]
    drift_plots: list[Plot]


@dataclass(frozen=True)
class Group:
    name: str
    info: FeatureInfo
    width: int
    imputed: bool
    # The train split first.
    losses: dict[str, SplitQuality]
    details: list[SplitDetail]


def describe_size(metadata: Metadata) -> Size:
    splits = [
        SplitSize(name, split.rows, len(split.shards), sum(shard.bytes for shard in split.shards))
        for name, split in metadata.splits.items()
    ]
    rows, total = sum(split.rows for split in splits), sum(split.bytes for split in splits)
    before = metadata.input.bytes / max(metadata.input.rows, 1)
    return Size(splits, rows, total, before, total / max(rows, 1))


def describe_mix(metadata: Metadata) -> Mix:
    train = metadata.splits[metadata.train_split]

    def share(source: SourceInfo, written: int) -> Share:
        shares = source.natural_share, source.target_share, written / max(train.rows, 1)
        return Share(source.name, source.rows, written, source.rows_left_out, *shares)

    sources, by_first = [], defaultdict(list)
    for source, written in zip(metadata.sources, train.source_rows, strict=True):
        # A source that only other splits have is no part of the mix.
        if source.rows or source.target_share:
            sources.append(share(source, written))
            by_first[source.key[:1]].append(sources[-1])
    sources.sort(key=_largest_first)
    first_level = []
    if len(metadata.mix.by) > 1 and 1 < len(by_first) < len(sources):
        totals = [_total("null" if k is None else k, parts) for (k,), parts in by_first.items()]
        first_level = _with_rest(sorted(totals, key=_largest_first))
    if len(sources) <= _CHARTED_SOURCES:
        return Mix(sources, first_level, [], None)
    scatter = share_scatter(*np.array([(s.natural, s.target, s.achieved) for s in sources]).T)
    return Mix(_with_rest(sources, 12), first_level, _with_rest(sources, _LISTED_SOURCES), scatter)


def _largest_first(share: Share) -> tuple[float, float]:
    return -share.natural, -share.target


def _with_rest(shares: list[Share], most: int = 12) -> list[Share]:
    if len(shares) <= most + 1:
        return shares
    return [*shares[:most], _total(f"{len(shares) - most:,} others", shares[most:])]


def _total(name: str, shares: list[Share]) -> Share:
    return Share(name, *map(sum, zip(*(share[1:] for share in shares), strict=True)))


def describe_groups(metadata: Metadata, quality: QualityReport) -> list[Group]:
    groups = []
    for name, info in metadata.features.items():
        measured: FeatureQuality | None = quality.features.get(name)
        splits = measured.splits.items() if measured else ()
        losses = dict(sorted(splits, key=lambda item: item[0] != metadata.train_split))
        details = [_detail(*item) for item in list(losses.items())[:_DETAILED_SPLITS]]
        imputed = bool(measured and measured.imputed)
        groups.append(Group(name, info, math.prod(info.shape), imputed, losses, details))
    return groups


def _worst(losses: Iterable[L], figure: Callable[[L], float | None]) -> list[L]:
    """Returns the few with the highest figure, leaving out those that have none."""
    measured = [loss for loss in losses if figure(loss) is not None]
    return sorted(measured, key=lambda loss: -(figure(loss) or 0))[:_WORST_LISTED]


def _detail(name: str, loss: SplitQuality) -> SplitDetail:
    by_index = {feature.index: feature for feature in loss.features}
    drawn = {found.index: found for found in loss.distributions}
    worst = _worst(loss.features, lambda feature: feature.rank_error)
    drifted = _worst(loss.features, lambda feature: feature.drift)

    notes = {f.index: "among the worst" for f in worst[: _PLOTS_IN_A_ROW - 1] if f.index in drawn}

    def from_average(index: int) -> float:
        # A drawn feature that is not among the listed ones is the median.
        own = by_index[index].rank_error if index in by_index else loss.rank_error
        return abs((own or 0) - (loss.rank_error or 0))

    rest = sorted(drawn.keys() - notes.keys(), key=from_average)
    notes |= dict.fromkeys(rest[:1], "more typical")
    plots = [
        Plot(drawn[i].name, note, by_index.get(i), [histogram(drawn[i]), cumulative(drawn[i])])
        for i, note in notes.items()
    ]
    drift_plots = [
        Plot(feature.name, "", feature, [cumulative(drawn[feature.index], drift=True)])
        for feature in drifted
        if feature.index in drawn and drawn[feature.index].fitted_quantiles
    ]
    sources: list[Loss] = [*_worst(loss.sources, lambda source: source.squared_error)]
    return SplitDetail(
        name,
        loss,
        worst,
        sources if loss.source_count > 1 else [],
        plots,
        drifted,
        drift_plots[:_PLOTS_IN_A_ROW],
    )
