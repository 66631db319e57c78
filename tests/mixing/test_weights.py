import csv
import itertools
import re

import numpy as np
import pytest

from packmix import JobError
from packmix.mixing.quotas import Apportionment
from packmix.mixing.weights import parse_weights, source_name, spread_weights, tempered_shares

SIZES = {("a", "x"): 9, ("a", "y"): 16, ("b", "x"): 100}


@pytest.mark.parametrize(
    ("betas", "expected"),
    [
        ((1, 1), [9 / 125, 16 / 125, 100 / 125]),
        ((0, 0), [1 / 4, 1 / 4, 1 / 2]),
        ((0.5, 0.5), [1 / 3 * 3 / 7, 1 / 3 * 4 / 7, 2 / 3]),
        ((5000, 1), [0, 0, 1]),
    ],
)
def test_each_level_has_its_own_beta(betas, expected):
    assert list(tempered_shares(SIZES, betas).values()) == pytest.approx(expected)


def test_zero_sizes_count_only_under_beta_zero():
    sizes = {("a", "x"): 0, ("b", "x"): 4, ("b", "y"): 0}
    assert list(tempered_shares(sizes, (0.5, 0.5)).values()) == [0, 1, 0]
    assert list(tempered_shares(sizes, (0, 0)).values()) == [0.5, 0.25, 0.25]


@pytest.mark.parametrize("name", ["synthetic", "real_hours"])
def test_shares_match_omnilingual(shared, name):
    def rows(file):
        lines = (shared / "golden/mixture" / file).read_text().splitlines()
        return list(csv.DictReader(lines, delimiter="\t"))

    hours = {(r["corpus"], r["language"]): float(r["hours"]) for r in rows(f"{name}.tsv")}
    cases = itertools.groupby(
        rows(f"{name}.weights.tsv"), lambda r: (float(r["beta_corpus"]), float(r["beta_language"]))
    )
    for betas, case in cases:
        expected = {(r["corpus"], r["language"]): float(r["weight"]) for r in case}
        assert tempered_shares(hours, betas) == pytest.approx(expected, rel=1e-12, abs=0)


def test_a_weight_for_a_corpus_is_divided_by_rows():
    leaves = parse_weights({"news": "3", "chat": {"en": 1, "(null)": 2}}, ["corpus", "language"])
    rows = {("news", "en"): 20, ("news", "de"): 10, ("chat", "en"): 5, ("chat", None): 5}
    assert list(spread_weights(leaves, rows).values()) == [2, 1, 1, 2]


@pytest.mark.parametrize("weight", [-1, "nan", "inf", "lots", None, True, [1], {}, {"x": 1}])
def test_a_bad_weight_is_named(weight):
    with pytest.raises(JobError, match=r"mix\.weights\.news"):
        parse_weights({"news": weight}, ["corpus"])


def test_distinct_sources_have_distinct_names():
    keys = [("a/b", "c"), ("a", "b/c"), ("a%2Fb", "c"), (None, "c"), ("(null)", "c"), ("", "c")]
    assert len(set(map(source_name, keys))) == len(keys)


def test_leftover_rows_go_to_the_largest_remainders():
    assert Apportionment([0.46, 0.27, 0.27, 0], [9] * 4).quotas(10) == [4, 3, 3, 0]


def test_proportional_weights_draw_every_row_once_at_any_scale():
    rows = [61_803_398_875_123, 3, 1, 31_415_926_535]
    assert Apportionment([count / sum(rows) for count in rows], rows).quotas(sum(rows)) == rows


def test_a_cap_with_uniform_weights_is_unimax():
    rows = np.random.default_rng(0).integers(1, 1000, 30).tolist()
    budget, expected = 20_000, {}
    for done, source in enumerate(np.argsort(rows)):
        expected[source] = min(budget / (30 - done), 2 * rows[source])
        budget -= expected[source]
    quotas = Apportionment([1] * 30, rows, 2).quotas(20_000)
    assert sum(quotas) == 20_000
    assert all(abs(quotas[source] - ideal) < 1 for source, ideal in expected.items())
    assert all(quota <= 2 * count for quota, count in zip(quotas, rows, strict=True))


def test_an_impossible_cap_offers_numbers_that_work():
    with pytest.raises(JobError) as raised:
        Apportionment([1, 1], [7, 100], 1.5).quotas(300)
    rows, passes = re.findall(r"to ([\d.]+) or", str(raised.value))
    assert sum(Apportionment([1, 1], [7, 100], 1.5).quotas(int(rows))) == 160
    assert sum(Apportionment([1, 1], [7, 100], float(passes)).quotas(300)) == 300


@pytest.mark.parametrize("max_passes", [None, 1, 2.5])
@pytest.mark.parametrize("seed", range(5))
def test_all_rows_is_the_fewest_that_leave_none_out(seed, max_passes):
    rng = np.random.default_rng(seed)
    rows = rng.integers(1, 30, 4)
    apportionment = Apportionment((rng.random(4) + 0.1).tolist(), rows.tolist(), max_passes)
    fewest = next(n for n in itertools.count(1) if (apportionment.quotas(n) >= rows).all())
    assert apportionment.fewest_rows_for_all() == fewest


def test_all_rows_is_found_for_a_tiny_weight():
    apportionment = Apportionment([1, 1e-9], [5, 10])
    total = apportionment.fewest_rows_for_all()
    assert [apportionment.quotas(n)[1] for n in (total - 1, total)] == [9, 10]
