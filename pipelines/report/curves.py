"""The report's plots of a group's loss against its size."""

from typing import NamedTuple

from packmix.schemas.errors import JobError, some
from packmix.schemas.stored.metadata import FeatureInfo, Metadata, RatePoint
from packmix.schemas.stored.quality_report import SplitQuality
from packmix.schemas.stored.tuning import Tuning

from .charts import Chart, rate_curve


class Curve(NamedTuple):
    points: tuple[RatePoint, ...]
    charts: list[Chart]


def tuned_points(
    metadata: Metadata, tuning: Tuning, where: str
) -> dict[str, tuple[RatePoint, ...]]:
    """Returns the curves of the build's own groups, and refuses those of another job."""
    points = {
        name: curve.points
        for name, curve in tuning.features.items()
        if (info := metadata.features.get(name))
        and (info.columns, info.shape) == (curve.columns, curve.shape)
    }
    if not points:
        raise JobError(
            f"{where} has no curve of this build's groups ({some(metadata.features) or 'none'}); "
            "run `packmix tune JOB --json` with the build's own job"
        )
    return points


def describe_curve(
    info: FeatureInfo, points: tuple[RatePoint, ...], train: SplitQuality | None
) -> Curve | None:
    if not points:
        return None
    sizes, size = [point.row_bytes for point in points], info.row_bytes
    worst = [point.worst_feature for point in points]
    own_db, own_rank = (train.db, train.rank_error) if train else (None, None)
    own_bits = train.worst_feature.kept_bits if train and train.worst_feature else None
    by_bytes = f"by bytes a {'frame' if info.kind == 'frames' else 'row'}"
    signals, signal = {"decoded": [point.db for point in points]}, "Signal"
    if any(point.by_row for point in points):
        signals["decoded"] = [each.by_row.median_db if each.by_row else None for each in points]
        own_db, signal = train.median_db if train else None, "The median's signal"
    # Among columns of every scale and tail, the lowest decibels say little.
    if info.kind != "scalars":
        signals["fitted"] = [each.db if each else None for each in worst]
    charts = [
        rate_curve(sizes, signals, (size, own_db), f"{signal} in dB, {by_bytes}"),
        rate_curve(
            sizes,
            {"decoded": [point.rank_error for point in points]},
            (size, own_rank),
            f"Rank error, {by_bytes}",
        ),
        rate_curve(
            sizes,
            {"fitted": [each.kept_bits if each else None for each in worst]},
            (size, own_bits),
            f"Bits that the worst feature keeps, {by_bytes}",
        ),
    ]
    return Curve(points, [chart for chart in charts if chart])
