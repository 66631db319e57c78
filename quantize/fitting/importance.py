"""Each feature's importance: given by the job, or learned from how well it predicts a label."""

import math
from fnmatch import fnmatchcase
from importlib.util import find_spec
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import xxhash

from packmix.kernels.arrays import FLOAT32_MAX, Doubles, Floats
from packmix.schemas.errors import InputError, JobError, how_to_install, suggest

from ..groups import FeatureGroup
from .gradients import read_gradients

# A number with more values than this is a quantity. Rarer classes than these count as one.
_MOST_CLASSES = 20
_LEAST_CLASS_ROWS = 5
_LEAST_ROWS = 100
_MOST_VALUES = 1 << 22
# Each model sees a few features at each split, so that it does not credit one of many alike.
_MODELS = 3
_FEATURE_SHARE = 0.5
_MOST_TREES = 300


def check_importance(group: FeatureGroup, schema: pa.Schema) -> None:
    """Refuses wrong names, and a label that cannot be learned from, before any row is read."""
    read_gradients(group)
    if group.importance and group.shape:
        _given_weights(group, math.prod(group.shape))
    label = group.label_column
    if label is None:
        return
    where = f"packed group {group.name!r}: `importance.label`"
    if label not in schema.names:
        raise JobError(
            f"{where} names {label!r}, which is no stored column (if the input has it, add it to "
            f"`columns`); {suggest(label, schema.names)}"
        )
    if label in group.columns:
        raise JobError(f"{where} names {label!r}, which the group packs; take it out of the group")
    kind = schema.field(label).type
    if pa.types.is_nested(kind) or isinstance(kind, pa.BaseExtensionType):
        raise JobError(f"{where} names {label!r}, which is {kind}; use one number or name a row")
    if find_spec("sklearn") is None:
        raise JobError(f"{where} needs scikit-learn; {how_to_install('importance')}")


def label_rows(column: pa.Array) -> Floats:
    """Returns `[rows, 3]` float32: parts that add up to a number, or a name's hash and a mark."""
    if pa.types.is_dictionary(column.type):
        column = column.dictionary_decode()
    if pa.types.is_temporal(column.type):
        column = column.view(pa.type_for_alias(f"int{column.type.bit_width}"))
    rows = np.zeros((len(column), 3), np.float32)
    if isinstance(next((each.as_py() for each in column.drop_null()[:1]), 0), str | bytes):
        names = pc.unique(column)
        hashes = [
            np.nan if name is None else xxhash.xxh3_64_intdigest(name) >> 40
            for name in names.cast(pa.large_binary()).to_pylist()
        ]
        rows[:, 0], rows[:, 2] = np.array(hashes)[pc.index_in(column, names).to_numpy()], 1
        return rows
    numbers = column.cast(pa.float64(), safe=False).to_numpy(zero_copy_only=False)
    numbers = numbers.clip(-FLOAT32_MAX, FLOAT32_MAX)
    rows[:, 0] = numbers
    rows[:, 1] = numbers - rows[:, 0]
    return rows


def feature_weights(group: FeatureGroup, sample: Floats, labels: Floats) -> Doubles | None:
    """`labels` are those of the sampled rows, as `label_rows` gives them."""
    if group.label_column is not None:
        return _learned_weights(group, sample, labels)
    is_given = group.importance and group.importance.weights
    return _given_weights(group, sample.shape[1]) if is_given else None


def _given_weights(group: FeatureGroup, width: int) -> Doubles:
    """A feature weighs 1 unless named. A later glob overrides an earlier one, and a name both."""
    given = (group.importance and group.importance.weights) or {}
    places = {group.label(at): at for at in range(width)}
    weights = np.ones(width)
    for pattern in sorted(given, key=lambda pattern: pattern in places):
        named = [pattern] if pattern in places else [n for n in places if fnmatchcase(n, pattern)]
        if not named:
            raise JobError(
                f"packed group {group.name!r}: `importance.weights` names {pattern!r}, which is "
                f"not in the group; {suggest(pattern, places)}"
            )
        weights[[places[name] for name in named]] = given[pattern]
    return weights


def _learned_weights(group: FeatureGroup, sample: Floats, labels: Floats) -> Doubles:
    """Returns the square of each feature's summed split gain, in boosted trees of the label."""
    from sklearn.ensemble import HistGradientBoostingClassifier, HistGradientBoostingRegressor
    from threadpoolctl import threadpool_limits

    values = labels[:, 0].astype(np.float64) + labels[:, 1]
    known = np.flatnonzero(~np.isnan(values))[: max(_MOST_VALUES // sample.shape[1], 4096)]
    target, classes = _target(values[known], is_named=bool(labels[:, 2].any()))
    has_contrast = (
        not classes or sum(np.unique(target, return_counts=True)[1] >= _LEAST_CLASS_ROWS) > 1
    )
    if len(known) < _LEAST_ROWS or not has_contrast:
        raise InputError(
            f"packed group {group.name!r}: `importance` cannot learn from {group.label_column!r}; "
            f"it needs {_LEAST_ROWS} train rows with a label, and 2 values of "
            f"{_LEAST_CLASS_ROWS} rows each, so check that column or give `weights`"
        )
    rows = sample[known].clip(-FLOAT32_MAX, FLOAT32_MAX)
    varied = np.flatnonzero(np.fmin.reduce(rows) < np.fmax.reduce(rows))
    kind = HistGradientBoostingClassifier if classes else HistGradientBoostingRegressor
    # A classifier of many classes grows a tree for each, in every round.
    rounds = min(100, _MOST_TREES // max(classes, 1))
    gains = np.zeros(sample.shape[1])
    # Its sums would otherwise depend on the thread count.
    with threadpool_limits(1, "openmp"):
        for seed in range(_MODELS if len(varied) else 0):
            model = kind(
                max_iter=rounds,
                max_features=_FEATURE_SHARE,
                l2_regularization=1,
                early_stopping=False,
                random_state=seed,
            )
            gains[varied] += _split_gains(model.fit(rows[:, varied], target), len(varied))
    return np.square(gains / gains.max()) if gains.any() else np.ones(len(gains))


def _target(values: Doubles, *, is_named: bool) -> tuple[Doubles, int]:
    """Returns classes and their number, or else ranks, which outliers cannot sway, and 0."""
    _, own, counts = np.unique(values, return_inverse=True, return_counts=True)
    if not is_named and len(counts) > _MOST_CLASSES:
        return (np.cumsum(counts) - counts / 2)[own] / len(values), 0
    order = np.argsort(-counts, kind="stable")[:_MOST_CLASSES]
    order = order[counts[order] >= _LEAST_CLASS_ROWS]
    classes = np.full(len(counts), -1.0)
    classes[order] = np.arange(len(order))
    return classes[own], len(order) + 1


def _split_gains(model: Any, width: int) -> Doubles:
    # scikit-learn has no public way to these, and permuting each feature is slower and noisier.
    nodes = np.concatenate([tree.nodes for trees in model._predictors for tree in trees])
    splits = nodes[nodes["is_leaf"] == 0]
    return np.bincount(splits["feature_idx"], splits["gain"], width).astype(np.float64)
