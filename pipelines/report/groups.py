"""What the report shows of each packed group: its worst features and sources, and a few plots."""

import math
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple, TypeVar

from packmix.schemas.stored.metadata import FeatureInfo, Metadata, RatePoint
from packmix.schemas.stored.quality_report import (
    FeatureQuality,
    Loss,
    QualityReport,
    SourceLoss,
    SplitQuality,
    ValueLoss,
)

from .charts import Chart, cumulative, histogram, row_spread
from .curves import Curve, describe_curve

L = TypeVar("L", bound=Loss)

_WORST_LISTED = 8
_PLOTS_IN_A_ROW = 3
_DETAILED_SPLITS = 8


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
    largest_errors: list[ValueLoss]
    worst_sources: list[SourceLoss]
    source_figure: str
    plots: list[Plot]
    drifted: list[ValueLoss]
    drift_plots: list[Plot]


@dataclass(frozen=True)
class GroupSection:
    name: str
    info: FeatureInfo
    width: int
    imputed: bool
    # The train split first.
    losses: dict[str, SplitQuality]
    details: list[SplitDetail]
    curve: Curve | None

    @cached_property
    def spreads(self) -> dict[str, Chart]:
        """How the rows' decibels are spread, for each split that has some to draw."""
        charts = {each.name: row_spread(each.loss.by_row, each.loss.db) for each in self.details}
        return {name: chart for name, chart in charts.items() if chart}


def describe_groups(
    metadata: Metadata, quality: QualityReport, tuned: Mapping[str, tuple[RatePoint, ...]]
) -> list[GroupSection]:
    groups = []
    for name, info in metadata.features.items():
        measured: FeatureQuality | None = quality.features.get(name)
        splits = measured.splits.items() if measured else ()
        losses = dict(sorted(splits, key=lambda item: item[0] != metadata.train_split))
        details = [_detail(*item, info) for item in list(losses.items())[:_DETAILED_SPLITS]]
        imputed = bool(measured and measured.imputed)
        curve = describe_curve(info, tuned.get(name, info.curve), losses.get(metadata.train_split))
        width = math.prod(info.shape)
        groups.append(GroupSection(name, info, width, imputed, losses, details, curve))
    return groups


def _worst(losses: Iterable[L], figure: str) -> list[L]:
    """Returns the few with the highest figure, leaving out those that have none."""
    measured = [loss for loss in losses if getattr(loss, figure) is not None]
    return sorted(measured, key=lambda loss: -getattr(loss, figure))[:_WORST_LISTED]


def _least_kept(features: Iterable[ValueLoss]) -> list[ValueLoss]:
    judged = [each for each in features if each.kept_bits is not None]
    return sorted(judged, key=lambda each: (not each.lost, each.kept_bits))[:_WORST_LISTED]


def _worst_sources(loss: SplitQuality, figure: str) -> list[SourceLoss]:
    """A source that is lost comes first, though its errors may be as small as its values."""
    lost = [each for each in loss.sources if each.lost]
    others = _worst((each for each in loss.sources if not each.lost), figure)
    return (lost + others)[:_WORST_LISTED] if loss.source_count > 1 else []


def _choose_plots(loss: SplitQuality, by_index: dict[int, ValueLoss]) -> dict[int, str]:
    """Picks among the features whose distributions were kept, and says why."""
    drawn = [found.index for found in loss.distributions]
    listed = [by_index[index] for index in drawn if index in by_index]
    notes = {feature.index: "the worst" for feature in _worst(listed, "rank_error")[:1]}
    # The very worst ranks often belong to features of no size, so show one that has some.
    others = _worst([f for f in listed if f.index not in notes], "rank_error")[:5]
    notes |= {feature.index: "among the worst" for feature in _worst(others, "squared_error")[:1]}

    def from_average(index: int) -> float:
        # A drawn feature that is not among the listed ones is the median.
        own = by_index[index].rank_error if index in by_index else loss.rank_error
        return abs((own or 0) - (loss.rank_error or 0))

    rest = sorted((index for index in drawn if index not in notes), key=from_average)
    notes |= dict.fromkeys(rest[:1], "more typical")
    return notes if len(drawn) > _PLOTS_IN_A_ROW else dict.fromkeys(drawn, "")


def _detail(name: str, loss: SplitQuality, info: FeatureInfo) -> SplitDetail:
    by_index = {feature.index: feature for feature in loss.features}
    drawn = {found.index: found for found in loss.distributions}
    drifted = _worst(loss.features, "drift")
    plots = [
        Plot(drawn[i].name, note, by_index.get(i), [histogram(drawn[i]), cumulative(drawn[i])])
        for i, note in _choose_plots(loss, by_index).items()
    ]
    drift_plots = [
        Plot(feature.name, "", feature, [cumulative(drawn[feature.index], drift=True)])
        for feature in drifted
        if feature.index in drawn and drawn[feature.index].fitted_quantiles
    ]
    source_figure = "rank_error" if info.kind == "scalars" else "squared_error"
    return SplitDetail(
        name,
        loss,
        _least_kept(loss.features) or _worst(loss.features, "rank_error"),
        _worst(loss.features, "squared_error"),
        _worst_sources(loss, source_figure),
        source_figure,
        plots,
        drifted,
        drift_plots[:_PLOTS_IN_A_ROW],
    )
