"""From statistics to a codec: which scheme, what to do about missing values, and what to say."""

from dataclasses import replace

import numpy as np
import pyarrow as pa

from ..schemas.errors import some
from ..schemas.limits import MAX_PCA_WIDTH
from ..schemas.metadata import Notice
from .arrays import Bools, Floats, as_float32
from .blas import one_blas_thread
from .codec import Codec
from .feature import FittedFeature
from .global_range import fit_global
from .groups import FeatureGroup
from .ordered import OrderedSample
from .pca import fit_pca
from .quantile import fit_quantile
from .reference import Reference
from .statistics import GroupStatistics, Observations
from .uniform import fit_uniform
from .values import float_type

_PCA_MARGIN_DB = 1.0
_LEAST_ROWS_TO_COMPARE = 16
_MOST_NAMES = 100


def fit_feature(statistics: GroupStatistics) -> FittedFeature:
    """Fits a group's codec. The same statistics always give the same codec file."""
    group, seen = statistics.group, statistics.observations()
    ordered = OrderedSample.of(seen.sample())
    codec, choice = _fit_codec(group, seen, ordered)
    codec = replace(
        codec,
        shape=group.shape or (),
        framed=group.kind == "frames",
        imputed=_typical_values(seen, ordered) if group.missing == "impute" else None,
    )
    notices = _empty_notice(group, seen) + _precision_notice(statistics, seen, ordered)
    return FittedFeature(group, codec, choice, tuple(notices), Reference.of(ordered))


def _fit_codec(
    group: FeatureGroup, seen: Observations, ordered: OrderedSample
) -> tuple[Codec, str]:
    if group.missing != "impute" and (seen.low > seen.high).all():
        nowhere = np.ones(seen.width, bool)
        return fit_uniform(ordered, seen.extremes(), group.bits, nowhere), "no values to fit on"
    if group.scheme == "global":
        return fit_global(seen, group.bits), ""
    extremes = seen.extremes()
    if group.missing == "impute":
        extremes = np.nan_to_num(extremes[0]), np.nan_to_num(extremes[1])
    reserved = _reserved(group, seen)
    scalars = group.scheme == "auto" and (group.kind == "scalars" or seen.width == 1)
    if seen.distinct and (scalars or group.scheme == "quantile"):
        codec = fit_quantile(
            ordered, extremes, seen.distinct, group.bits, reserved, group.missing == "auto"
        )
        return codec, "scalar columns" if scalars else ""
    use_pca, choice = group.scheme == "pca", ""
    if group.scheme == "auto":
        use_pca, choice = _choose(group, seen, extremes)
    if use_pca:
        with one_blas_thread():
            return fit_pca(seen.sample(), extremes, group.bits), choice
    # Where some features have gaps, the others are likely to have them in other splits.
    if group.bits > 1 and (reserved & (seen.low <= seen.high)).any():
        reserved[:] = True
    return fit_uniform(ordered, extremes, group.bits, reserved), choice


def _reserved(group: FeatureGroup, seen: Observations) -> Bools:
    """Marks the features whose top code must mean missing."""
    if group.missing != "auto":
        return np.full(seen.width, group.missing == "reserve")
    gaps = seen.missing > 0
    if group.bits == 1:
        # A missing code would silently turn a varying feature into a constant.
        return np.asarray(gaps & (seen.low >= seen.high))
    return np.asarray(gaps)


def _choose(
    group: FeatureGroup, seen: Observations, extremes: tuple[Floats, Floats]
) -> tuple[bool, str]:
    """Says whether `pca` beats `uniform` on sampled rows that neither was fitted on, and why."""
    if seen.width > MAX_PCA_WIDTH:
        return False, f"pca takes at most {MAX_PCA_WIDTH:,} values in a row"
    if group.missing == "reserve" or (group.missing == "auto" and seen.missing.any()):
        return False, "pca has no code for missing values"
    sample = seen.sample()
    if len(sample) < _LEAST_ROWS_TO_COMPARE:
        return False, "too few rows to compare schemes"
    held, rest = np.split(sample, [max(len(sample) // 8, _LEAST_ROWS_TO_COMPARE // 4)])
    unreserved = np.zeros(seen.width, bool)
    uniform = _error(fit_uniform(OrderedSample.of(rest), extremes, group.bits, unreserved), held)
    if uniform == 0:
        return False, "uniform was lossless on held-out rows"
    with one_blas_thread():
        pca = _error(fit_pca(rest, extremes, group.bits), held)
    gain = 10 * np.log10(uniform / max(pca, uniform * 1e-10))
    return (
        bool(gain >= _PCA_MARGIN_DB),
        f"pca was {abs(gain):.1f} dB {'better' if gain >= 0 else 'worse'} than uniform on held-out "
        f"rows, and needs to be {_PCA_MARGIN_DB:g} dB better",
    )


def _error(codec: Codec, rows: Floats) -> float:
    finite = np.isfinite(rows)
    rows = np.where(finite, rows, np.nan_to_num(np.mean(codec.bounds(), axis=0, dtype=np.float64)))
    errors = codec.decode(codec.encode(rows)) - rows
    return float(np.square(errors).sum(where=finite & np.isfinite(errors)))


def _typical_values(seen: Observations, ordered: OrderedSample) -> Floats:
    """Returns each feature's median, or 0 if it has no values."""
    unsampled = np.nan_to_num(seen.extremes()[0])
    return as_float32(np.where(ordered.counts > 0, ordered.centre, unsampled))


def _empty_notice(group: FeatureGroup, seen: Observations) -> list[Notice]:
    names = _labels(group, seen.low > seen.high)
    if not names:
        return []
    outcome = "decodes as NaN" if group.missing != "impute" else "is imputed as 0"
    message = (
        f"packed group {group.name!r}: the train split has no finite value of {some(names)}, so "
        f"nothing was fitted there and it {outcome}; check the input, or take it out of `pack`"
    )
    return [Notice(kind="all_missing", message=message, names=names[:_MOST_NAMES])]


def _precision_notice(
    statistics: GroupStatistics, seen: Observations, ordered: OrderedSample
) -> list[Notice]:
    """Warns of columns whose values run together in float32, as ids and timestamps do."""
    group = statistics.group
    integral = np.array([pa.types.is_integer(kind) for kind in statistics.value_types])
    rounded = np.array([float_type(kind) is np.float64 for kind in statistics.value_types])
    varied = seen.low < seen.high
    largest = np.where(seen.low <= seen.high, np.maximum(-seen.low, seen.high), 0)
    typical = np.abs(ordered.centre)
    crowded = (typical > 2**24) | (typical * 2.0**-24 * 1024 > seen.high - seen.low)
    names = _labels(group, rounded & np.where(integral, largest > 2**24, varied & crowded))
    if not names:
        return []
    message = (
        f"packed group {group.name!r}: float32 cannot tell the values of {some(names)} apart; "
        "carry ids and timestamps unpacked, or subtract an offset first"
    )
    return [Notice(kind="precision", message=message, names=names[:_MOST_NAMES])]


def _labels(group: FeatureGroup, marked: Bools) -> tuple[str, ...]:
    if marked.all():
        return group.columns
    return tuple(group.label(feature) for feature in np.flatnonzero(marked).tolist())
