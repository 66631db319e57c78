"""From a group's statistics to its fitted codec."""

from dataclasses import replace
from functools import partial

import numpy as np

from packmix.kernels.arrays import Doubles, Floats
from packmix.schemas.errors import InputError
from packmix.schemas.stored.metadata import RatePoint

from ..codec import Codec
from ..feature import FittedGroup
from ..groups import FeatureGroup
from ..quality.misfit import FEWEST_ROWS, Errors, inexact_features, judged_rows
from ..schemes.fit_statistics import FitStatistics
from ..schemes.scheme import TooFewBitsError, scheme_named
from ..schemes.uniform import fit_uniform
from ..summaries.drift import DriftBaseline
from .auto import select_codec, with_lost_outliers
from .bit_rate_search import BitRateSearch
from .constraints import with_constraints
from .notices import fit_notices
from .selector import FitResult
from .statistics import GroupStatistics

# A feature whose every value came this often has no tail, so any new value is a change.
_COMMON_REPEATS = 20


def fit_group(statistics: GroupStatistics) -> FittedGroup:
    """Fits a group's codec. The same statistics always give the same codec file."""
    group, stats = statistics.group, statistics.finish()
    search = _search(statistics, stats) if group.finds_bits else None
    # If no size meets the limits, the group gets its most bits and the build's gate decides.
    fitted = fit_statistics(group, stats, search.fewest() if search else None)
    return replace(fitted, curve=search.curve()) if search else fitted


def fit_statistics(
    group: FeatureGroup, stats: FitStatistics, found: FitResult | None = None
) -> FittedGroup:
    """Fits a codec unless one was `found`, and records what later rows are compared with."""
    try:
        codec, choice, outliers = found or fit_codec(group, stats, stats)
    except TooFewBitsError as error:
        raise InputError(f"packed group {group.name!r}: {error}") from None
    notices = fit_notices(group, stats, codec, outliers)
    baseline = DriftBaseline.of(stats.ordered).with_correlations(stats.sample)
    accuracy = None
    # A large sample's first rows are those that were held out.
    if len(rows := stats.sample[: judged_rows(stats.width)]):
        accuracy = Errors.of(codec, rows).accuracy(_unseen_shares(codec, stats))
    group = replace(group, bits=codec.bits)
    return FittedGroup(group, codec, choice, notices, baseline, accuracy=accuracy)


def probe_rows(stats: FitStatistics) -> Floats:
    """Returns rows that hold each feature's extremes, and all its values if those are listed."""
    rows = [stats.sample[: judged_rows(stats.width)], np.array(stats.extremes)]
    if len(listed := np.flatnonzero(np.isfinite(stats.distinct_counts) & stats.has_values)):
        every = np.tile(stats.medians(), (int(stats.distinct_counts[listed].max()), 1))
        for feature in listed.tolist():
            every[:, feature] = np.resize(np.asarray(stats.distinct(feature)), len(every))
        rows.append(every)
    return np.concatenate(rows, dtype=np.float32)


def _unseen_shares(codec: Codec, stats: FitStatistics) -> Doubles:
    """Returns `Accuracy.unseen`: a bound on Good and Turing's estimate, from the lone values."""
    shares = np.full(stats.width, np.inf)
    if not codec.is_monotone:
        return shares
    exact = (stats.ordered.counts >= FEWEST_ROWS) & ~inexact_features(codec, probe_rows(stats))
    for feature in np.flatnonzero(exact).tolist():
        values = stats.ordered.values[feature, : stats.ordered.counts[feature]]
        repeats = np.diff(np.flatnonzero(np.r_[True, values[1:] != values[:-1], True]))
        if len(repeats) <= 2 or repeats.min() >= _COMMON_REPEATS:
            shares[feature] = 0
        elif (lone := np.count_nonzero(repeats == 1)) <= 1 + len(values) // 100:
            shares[feature] = (2 * lone + 8) / len(values)
    return shares


def measure_rates(statistics: GroupStatistics, *, every_bit: bool) -> tuple[RatePoint, ...]:
    """Measures the fewest bits that meet the group's limits, and the usual ones if asked."""
    search = _search(statistics, statistics.finish())
    if every_bit:
        search.measure_usual_rates()
    if statistics.group.quality.bound_precision:
        search.fewest()
    return search.curve()


def _search(statistics: GroupStatistics, stats: FitStatistics) -> BitRateSearch:
    fit = partial(fit_codec, statistics.group, stats)
    return BitRateSearch(statistics.group, stats, fit, statistics.other_splits(), statistics.tails)


def fit_codec(group: FeatureGroup, whole: FitStatistics, stats: FitStatistics) -> FitResult:
    """Fits to `stats`, which may be part of the `whole`. Imputed medians come from the whole."""
    scheme, imputes = scheme_named(group.scheme), group.missing == "impute"
    is_empty = not (imputes or stats.has_values.any())
    if is_empty and stats.bits % 1:
        fitted = FitResult(scheme_named("columnwise").fit_codec(stats))
    elif is_empty:
        fitted = FitResult(fit_uniform(stats, np.ones(stats.width, bool)), "no values to fit on")
    elif scheme.fit is None:
        fitted = select_codec(stats)
    else:
        fitted = FitResult(scheme.fit_codec(stats))
        if scheme.drops_outliers or scheme.holds_far_rows:
            fitted = with_lost_outliers(fitted, stats, stats.outlier_bounds)
    codec = replace(
        fitted.codec,
        shape=group.shape or (),
        framed=group.kind == "frames",
        imputed=whole.medians() if imputes else None,
    )
    # A job that names `global` asks for GiGL's very values.
    if group.scheme != "global":
        codec = with_constraints(codec, stats)
    return fitted._replace(codec=codec)
