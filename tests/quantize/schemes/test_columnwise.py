"""A code of its own length for each column, and the importance that decides it."""

import io

import numpy as np
import pyarrow as pa
import pytest

from packmix.quantize.feature import FittedGroup
from packmix.quantize.fitting.importance import check_importance
from packmix.quantize.groups import resolve_groups
from packmix.quantize.quality.concerns import quality_notices
from packmix.schemas.errors import InputError, JobError
from packmix.schemas.job.file import load_job
from packmix.schemas.stored.quality_report import QualityReport
from tests.quantize.support import fit, measure, round_trip, scalars

NORMAL = np.random.default_rng(0).standard_normal((1200, 4), np.float32)
# A flag, a constant, five categories, a flag with gaps, and two quantities.
TABLE = np.column_stack(
    [
        NORMAL[:, 0] > 1,
        np.full(1200, 7),
        np.arange(1200) % 5 * 10,
        np.where(NORMAL[:, 1] > 1, np.nan, NORMAL[:, 1] > 0),
        NORMAL[:, 2:],
    ]
).astype(np.float32)


def bits_of(rows, **spec):
    return fit(scalars(rows), **spec).codec.column_bits.tolist()


def group_with(batch, **spec):
    pack = {"columns": "x*", "name": "x", **spec}
    return resolve_groups(load_job({"input": ".", "output": ".", "pack": pack}).pack, batch.schema)[
        0
    ]


def test_under_best_flags_take_what_they_need_and_the_rest_goes_to_others():
    feature = fit(scalars(TABLE), scheme="best", bits=3)
    assert feature.codec.column_bits.tolist() == [2, 1, 3, 2, 5, 5]
    assert feature.codec.row_bytes == 3
    decoded = round_trip(feature, scalars(TABLE))
    np.testing.assert_array_equal(decoded[:, :4], TABLE[:, :4])
    assert [len(np.unique(values)) for values in decoded[:, 4:].T] == [31, 31]
    assert fit(scalars(NORMAL), scheme="best", bits=3).codec.scheme == "quantile"


@pytest.mark.parametrize("bits", [1.5, 3, 5.2, 8])
def test_the_codec_file_is_enough_to_encode_and_decode(bits):
    feature = fit(scalars(TABLE), scheme="columnwise", bits=bits)
    file = dict(np.load(io.BytesIO(feature.to_bytes()), allow_pickle=False))
    rows, coded = TABLE[:60], np.flatnonzero(file["column_bits"])
    lengths = file["column_bits"][coded].astype(int)
    codes = (rows[:, coded, None] > file["thresholds"]).sum(axis=2)
    codes = np.where(np.isnan(rows[:, coded]), 2**lengths - 1, codes)
    texts = ["".join(f"{c:0{n}b}" for c, n in zip(row, lengths, strict=True)) for row in codes]
    expected = np.packbits([[digit == "1" for digit in text] for text in texts], axis=1)
    codec = FittedGroup.from_bytes(feature.to_bytes()).codec
    assert lengths.sum() == int(6 * bits)
    assert np.array_equal(codec.encode(rows), expected)
    assert all(np.array_equal(codec.encode(r), e) for r, e in zip(rows, expected, strict=True))
    values = np.tile(file["fill"], (60, 1))
    values[:, coded] = file["levels"][np.arange(len(coded)), codes]
    np.testing.assert_array_equal(codec.decode(expected), values)


@pytest.mark.parametrize("column", [0, 1])
def test_a_gap_without_a_code_is_refused_or_imputed(column):
    later = TABLE[:5].copy()
    later[3, column] = np.nan
    with pytest.raises(InputError, match=f"'x{column}' has a null.*missing: reserve"):
        round_trip(fit(scalars(TABLE), scheme="columnwise", bits=3), scalars(later))
    for missing, expected in (("reserve", np.nan), ("impute", [0, 7][column])):
        feature = fit(scalars(TABLE), scheme="columnwise", bits=3, missing=missing)
        np.testing.assert_equal(round_trip(feature, scalars(later))[3, column], expected)


def test_a_weight_twice_as_large_is_one_more_bit():
    assert bits_of(NORMAL, bits=4, importance={"weights": {"x0": 4, "x[12]": 2}}) == [5, 4, 4, 3]
    assert bits_of(NORMAL, bits=4, importance={"weights": {"x3": 16, "*": 1}}) == [3, 3, 3, 7]
    assert bits_of(TABLE, bits=3, importance={"weights": {"x0": 1e9}})[0] == 1


def test_columns_without_gaps_can_take_one_bit_rather_than_none():
    assert bits_of(NORMAL, bits=2, importance={"weights": {"x0": 16}}) == [5, 1, 1, 1]
    assert bits_of(NORMAL, bits=2, importance={"weights": {"x0": 1e6}}, min_bits=1) == [5, 1, 1, 1]


def test_a_label_without_scikit_learn_names_the_extra(monkeypatch):
    monkeypatch.setattr("packmix.quantize.fitting.importance.find_spec", lambda name: None)
    batch = pa.record_batch({"x0": [1.0], "x1": [2.0], "label": [0]})
    with pytest.raises(JobError, match=r"needs scikit-learn.*importance"):
        check_importance(group_with(batch, importance={"label": "label"}), batch.schema)


def test_a_column_without_bits_is_named_and_min_bits_prevents_it():
    spec = {"bits": 3, "importance": {"weights": {"x1": 0}}}
    feature = fit(scalars(NORMAL), **spec)
    report = QualityReport(features={"x": measure(feature, scalars(NORMAL))})
    assert [(n.kind, n.names) for n in quality_notices(report)] == [("no_bits", ("x1",))]
    assert round_trip(feature, scalars(NORMAL))[:, 1] == pytest.approx(np.median(NORMAL[:, 1]), 0.2)
    assert bits_of(NORMAL, min_bits=2, **spec) == [4, 2, 3, 3]
    with pytest.raises(InputError, match=r"'x': its values need 8 bits.*lower `min_bits`"):
        bits_of(np.where(NORMAL > 2, np.nan, NORMAL), **spec | {"bits": 1}, min_bits=1)


@pytest.mark.parametrize(
    ("spec", "message"),
    [
        ({"importance": {}}, "one of `label: COLUMN`, `weights"),
        ({"importance": {"weights": {"x0": -1}}}, "at least 0"),
        ({"importance": {"weights": {"x9": 2}}}, "'x9', which is not in the group"),
        ({"importance": {"label": "lable"}}, "no stored column.*; did you mean 'label'"),
        ({"importance": {"label": "x0"}}, "which the group packs"),
        ({"importance": {"label": "boxes"}}, "one number or name a row"),
        ({"importance": {"label": "label"}, "scheme": "pca"}, "cannot share bits"),
        ({"importance": {"label": "label", "min_bits": 1}}, "belongs in a group under `pack`"),
        ({"importance": {"label": "label"}, "bits": 2, "min_bits": 3}, "more than `bits`"),
        ({"min_bits": 1}, "give both, or neither"),
        ({"bits": 1.5, "scheme": "uniform"}, "`uniform` takes .* not 1.5.*remove `scheme`"),
        ({"bits": "1,5"}, "a number such as 4 or 1.5, or `auto`"),
    ],
)
def test_wrong_settings_are_refused_before_any_row_is_read(spec, message):
    batch = pa.record_batch({"x0": [1.0], "x1": [2.0], "label": [0], "boxes": [[1]]})
    with pytest.raises(JobError, match=message):
        check_importance(group_with(batch, **spec), batch.schema)
