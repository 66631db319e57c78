"""What the user should know about a fitted codec."""

import numpy as np

from packmix.kernels.arrays import Bools
from packmix.schemas.errors import some
from packmix.schemas.stored.metadata import Notice

from ..codec import Codec
from ..groups import FeatureGroup
from ..quality.evaluation import round_trip
from ..schemes.fit_statistics import EvalSample, FitStatistics
from ..summaries.sentinels import RARE_SHARE


def fit_notices(
    group: FeatureGroup, stats: FitStatistics, codec: Codec, outliers: Bools | np.bool_
) -> tuple[Notice, ...]:
    """The codec file stores these, so a change to their text changes fingerprints."""
    is_chosen = group.scheme == "auto"
    real_values_lost, sentinels_lost = _lost_beside_sentinels(stats, codec)
    outcome = "decodes as NaN" if group.missing != "impute" else "is imputed as 0"
    concerns = (
        (
            "all_missing",
            ~stats.has_values,
            "the train split has no value of {} that is finite in float32, so nothing was fitted "
            f"there and it {outcome}; check the input, or take it out of `pack`",
        ),
        (
            "precision",
            stats.is_lost_in_float32,
            "values are packed as float32, which cannot tell those of {} apart; take ids and "
            "timestamps out of `pack`, or subtract an offset from them first",
        ),
        (
            "one_level",
            stats.varies & (codec.bits == 1 and group.missing == "reserve"),
            "at 1 bit, `missing: reserve` leaves one level, so all values of {} decode alike; "
            "use 2 or more `bits`, or `missing: impute`",
        ),
        (
            "lost_features" if is_chosen else "one_level",
            real_values_lost,
            "at 1 bit, the sentinels of {} leave one level, so all its real values decode alike; "
            "use 2 or more `bits`, or store the sentinels as nulls",
        ),
        (
            "lost_sentinels",
            sentinels_lost & is_chosen,
            "the sentinels of {}, such as -999, have no code, and decode as real values; use 2 or "
            "more `bits`, or store the sentinels as nulls",
        ),
        (
            "lost_outliers" if is_chosen else "outliers",
            outliers,
            "a few train values of {} lie far beyond all others, so they were left out of the fit "
            "and saturate; check the input for corrupt or placeholder values",
        ),
    )
    return tuple(
        Notice(
            kind=kind,
            message=f"packed group {group.name!r}: {text.format(some(names))}",
            names=names,
        )
        for kind, marked, text in concerns
        if (names := _labels(group, marked))
    )


def _lost_beside_sentinels(stats: FitStatistics, codec: Codec) -> tuple[Bools, Bools]:
    """Marks the 1-bit features whose real values decode alike, and those whose sentinels are lost.

    The zero of sparse data does not count: telling it from the rest is a good use of one bit.
    """
    alike, hidden = np.zeros((2, codec.width), bool)
    if not (has_one_bit := codec.feature_bits() == 1).any():
        return alike, hidden
    sentinels, rows = stats.sentinels, stats.sample
    suspects = np.flatnonzero(
        has_one_bit & (sentinels.sentinel_share > 0) & (sentinels.frequent != 0)
    )
    if len(suspects):
        decoded = round_trip(codec, stats, EvalSample(rows))
        for at in suspects.tolist():
            before, after = (
                (sentinels.low[at] < each[:, at]) & (each[:, at] < sentinels.high[at])
                for each in (rows, decoded)
            )
            alike[at] = len(np.unique(decoded[before, at])) == 1
            is_sentinel = ~before & np.isfinite(rows[:, at])
            hidden[at] = sentinels.sentinel_share[at] >= RARE_SHARE and after[is_sentinel].all()
    return alike, hidden


def _labels(group: FeatureGroup, marked: Bools | np.bool_) -> tuple[str, ...]:
    if marked.all():
        return group.columns
    return tuple(group.label(feature) for feature in np.flatnonzero(marked).tolist())
