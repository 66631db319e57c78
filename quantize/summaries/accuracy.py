"""How closely a codec kept the rows of its fit, against which later rows are held."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from packmix.kernels.arrays import Bools, Doubles, Floats, squared_lengths

from .drift import SHARES, DriftBaseline

# How far under a codec's usual figures a row may be, and still need no other codec tried.
_ROW_SLACK_DB = 3.0


@dataclass(frozen=True, eq=False)
class Accuracy:
    """`quality/misfit.py` defines the figures."""

    # The mean over rows of their decibels, and of their squared error in decibels. Then a bound on
    # the share of rows that fall far below that mean.
    by_row: Doubles
    # Each feature's mean error, as a share of its spread.
    by_feature: Doubles
    # For a lossless feature, the share of like rows that may bring a value which the fit never
    # saw. Infinite for the others.
    unseen: Doubles

    @property
    def exact(self) -> Bools:
        return np.isfinite(self.unseen)

    @classmethod
    def assumed(cls, bits: Doubles, fitted: DriftBaseline) -> Self:
        """For a codec file of version 1 or 2: a little less than a scalar code would keep."""
        db = max(6.02 * float(bits.mean()) - 8, 0)
        error_db = 10 * np.log10(max(float(np.nansum(fitted.variances)), 1e-300)) - db
        return cls(np.array([db, error_db, 0.01]), 2.0**-bits, np.full(len(bits), np.inf))

    def allowance(self, fitted: DriftBaseline, db: float, rows: Floats) -> Doubles:
        """Returns the squared error that each row may have, as one like the fitted rows at `db`."""
        with np.errstate(all="ignore"):
            signal = squared_lengths(rows - fitted.quantiles[:, len(SHARES) // 2])
        error_db = self.by_row[1]
        usual = np.minimum(signal.astype(np.float64) * 10 ** (-db / 10), 10 ** (error_db / 10))
        return np.asarray(usual * 10 ** (_ROW_SLACK_DB / 10))
