"""The median row's decibels, and the rare huge rows that a sum must count."""

import numpy as np
import pytest

from packmix.quantize.quality.evaluation import row_decibels

RANDOM = np.random.default_rng(0)
NORMAL, NOISE = RANDOM.standard_normal((2, 2000, 64), np.float32)


@pytest.mark.parametrize("offset", [0, 1000])
@pytest.mark.parametrize("huge", [1, 1e4])
def test_a_rows_decibels_ignore_an_offset_and_huge_rows(offset, huge):
    rows, noise = NORMAL + offset, NOISE / 10
    rows[::10, 3] += huge - 1
    noise[::10] *= huge
    found = row_decibels(rows, rows + noise)
    expected = 10 * np.log10(np.square(NORMAL).sum(axis=1) / np.square(NOISE / 10).sum(axis=1))
    np.testing.assert_allclose(np.delete(found - expected, np.s_[::10]), 0, atol=0.15)


def test_rows_that_are_lossless_partly_missing_or_padding():
    rows = np.concatenate([NORMAL[:100], np.zeros((200, 64), np.float32)])
    decoded = rows * np.float32(0.9)
    decoded[0], rows[1, :9], decoded[1, :9] = rows[0], np.nan, np.nan
    found = row_decibels(rows, decoded)
    assert found[0] == np.inf
    np.testing.assert_allclose(found[1:100], 20, atol=1e-4)
    assert np.isnan(found[100:]).all()
