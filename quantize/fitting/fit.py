"""From a group's statistics to its fitted codec."""

from dataclasses import replace
from functools import partial

import numpy as np

from packmix.schemas.errors import InputError
from packmix.schemas.stored.metadata import RatePoint

from ..feature import FittedGroup
from ..groups import FeatureGroup
from ..schemes.fit_statistics import FitStatistics
from ..schemes.scheme import TooFewBitsError, scheme_named
from ..schemes.uniform import fit_uniform
from ..summaries.drift import DriftBaseline
from .auto import select_codec
from .bit_rate_search import BitRateSearch
from .constraints import with_constraints
from .notices import fit_notices
from .selector import FitResult
from .statistics import GroupStatistics


def fit_group(statistics: GroupStatistics) -> FittedGroup:
    """Fits a group's codec. The same statistics always give the same codec file."""
    group, stats = statistics.group, statistics.finish()
    search = _search(statistics, stats) if group.finds_bits else None
    try:
        # If no size meets the limits, the group gets its most bits and the build's gate decides.
        codec, choice, outliers = (search and search.fewest()) or _fit(group, stats, stats)
    except TooFewBitsError as error:
        raise InputError(f"packed group {group.name!r}: {error}") from None
    notices = fit_notices(group, stats, codec, outliers)
    baseline, curve = DriftBaseline.of(stats.ordered), search.curve() if search else ()
    return FittedGroup(replace(group, bits=codec.bits), codec, choice, notices, baseline, curve)


def measure_rates(statistics: GroupStatistics, *, every_bit: bool) -> tuple[RatePoint, ...]:
    """Measures the fewest bits that meet the group's limits, and the usual ones if asked."""
    search = _search(statistics, statistics.finish())
    if every_bit:
        search.measure_usual_rates()
    if statistics.group.quality.bound_precision:
        search.fewest()
    return search.curve()


def _search(statistics: GroupStatistics, stats: FitStatistics) -> BitRateSearch:
    fit = partial(_fit, statistics.group, stats)
    return BitRateSearch(statistics.group, stats, fit, statistics.other_splits(), statistics.tails)


def _fit(group: FeatureGroup, whole: FitStatistics, stats: FitStatistics) -> FitResult:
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
        outliers = stats.outlier_bounds.has_outliers if scheme.drops_outliers else np.False_
        fitted = FitResult(scheme.fit_codec(stats), outliers=outliers)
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
