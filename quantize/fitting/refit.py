"""Fits another codec for rows that seem not to fit, and keeps it only if it serves them better."""

from contextlib import suppress
from dataclasses import replace

import numpy as np

from packmix.kernels.arrays import Bools, as_float32
from packmix.schemas.limits import MAX_CODECS
from packmix.schemas.stored.metadata import Notice

from ..codec import NoMissingCodeError
from ..feature import FittedGroup
from ..groups import FeatureGroup
from ..quality.misfit import (
    FEWEST_ROWS,
    Errors,
    count_inexact,
    far_minority,
    gains_enough,
    inexact_features,
    judged_rows,
    no_longer_lossless,
)
from ..schemes.fit_statistics import FitStatistics
from ..schemes.scheme import scheme_named
from ..summaries.sketches import DistinctValues
from .fit import fit_codec, fit_statistics, probe_rows
from .selector import hold_out
from .statistics import GroupStatistics

# From this size, the held-out rows would add too little to be worth a second fit.
_LARGE_VALUES = 1 << 21


def as_refitted(group: FeatureGroup, current: FittedGroup) -> FeatureGroup:
    """All of a group's codecs have the first one's size and settings."""
    return replace(current.group, quality=group.quality, importance=group.importance)


def better_codec(current: FittedGroup, statistics: GroupStatistics) -> FittedGroup | None:
    """Returns a codec of these rows, unless the group's present codecs do about as well."""
    group, stats = statistics.group, statistics.finish()
    if group.missing == "auto":
        stats = replace(stats, has_missing=stats.has_missing | _may_be_missing(current))
    if fitted := _lossless_again(current, group, stats):
        return fitted
    if len(stats.sample) < FEWEST_ROWS:
        return None
    # Each row takes the codec that suits it, so a new one need serve only those that have none.
    if not stats.is_scalars and (is_far := far_minority(current, stats.sample)).any():
        rows, more = stats.sample[is_far], stats.more_rows
        if len(more):
            rows = np.concatenate([rows, more[far_minority(current, more)]])
        if len(rows) >= FEWEST_ROWS:
            fitted = _if_better(current, group, statistics.of_some(stats, rows))
    return fitted or _if_better(current, group, stats)


def with_missing_code(group: FeatureGroup, current: FittedGroup) -> FeatureGroup:
    """Returns the settings of a codec for the rows that the others refuse for a missing value."""
    group = as_refitted(group, current)
    scheme = group.scheme if scheme_named(group.scheme).has_missing_code else "auto"
    return replace(group, scheme=scheme, missing="reserve")


def _if_better(
    current: FittedGroup, group: FeatureGroup, stats: FitStatistics
) -> FittedGroup | None:
    train, held_out = hold_out(stats)
    trial, rows = (
        fit_codec(group, stats, _unaware_of_others(train)),
        held_out.rows[: 4 * judged_rows(stats.width)],
    )
    old, new = (Errors.of(codec, rows) for codec in (current.codec, trial.codec))
    if not gains_enough(old, new, stats.is_scalars):
        return None
    is_final = stats.sample.size >= _LARGE_VALUES and not trial.codec.is_monotone
    return fit_statistics(group, stats, trial if is_final else None)


def _unaware_of_others(train: FitStatistics) -> FitStatistics:
    """The exact extremes and distinct values would give the held-out rows away."""
    if isinstance(train.sketch, DistinctValues):
        sketch = DistinctValues(train.width, 1 << 8)
        sketch.add(train.sample)
        train = replace(train, sketch=sketch)
    sampled = train.ordered.quantiles(np.array([0.0, 1.0])).T
    low, high = as_float32(np.where(train.ordered.counts > 0, sampled, train.extremes))
    return replace(train, extremes=(low, high)) if train.sample.size < _LARGE_VALUES else train


def unfit_notice(group: str) -> Notice:
    message = (
        f"packed group {group!r}: the train rows do not fit the codec of `codecs_from`, and one "
        "fitted on them would keep much more; check the data, or remove `codecs_from`"
    )
    return Notice(kind="unfit_rows", message=message, names=(group,))


def limit_notice(group: str) -> Notice:
    message = (
        f"packed group {group!r} has {MAX_CODECS} codecs, the most that it may, and some new rows "
        "seem to fit none; `--refit`, or a new output, starts again with one. `min_db` bounds "
        "what new rows may lose"
    )
    return Notice(kind="codec_limit", message=message, names=(group,))


def _lossless_again(
    current: FittedGroup, group: FeatureGroup, stats: FitStatistics
) -> FittedGroup | None:
    """Returns a new codec if it keeps all the values of a feature that is no longer lossless."""
    if not any(member.usual_accuracy.exact.any() for member in current.members):
        return None
    # The sample shows how common the lost values are, and the probes find the rare ones.
    rows = probe_rows(stats)
    inexact = np.maximum(count_inexact(current, stats.sample), count_inexact(current, rows) > 0)
    lost = no_longer_lossless(current, inexact, len(stats.sample)) & _have_few_values(stats)
    fitted = fit_statistics(group, stats) if lost.any() else None
    return fitted if fitted and (lost & ~inexact_features(fitted.codec, rows)).any() else None


def _have_few_values(stats: FitStatistics) -> Bools:
    """Whole numbers count too, since a scheme that lists no values can keep those."""
    with np.errstate(invalid="ignore"):
        return np.isfinite(stats.distinct_counts) | ~(stats.sample % 1 > 0).any(axis=0)


def _may_be_missing(current: FittedGroup) -> Bools:
    """Marks the features that have a code for a missing value, so that they go on having one."""
    codec = current.members[0].codec
    marks, centre = np.zeros(codec.width, bool), np.nan_to_num(codec.bounds()[0])
    features = np.arange(codec.width)
    for tried in features[:, None] if current.group.kind == "scalars" else [features]:
        with suppress(NoMissingCodeError):
            codec.encode_matrix(
                as_float32(np.where(np.isin(features, tried), np.nan, centre))[None]
            )
            marks[tried] = True
    return marks
