"""Fits a row coder, choosing its centres, bases and gains by their error on held-out rows."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace
from functools import cached_property, partial
from operator import attrgetter
from typing import NamedTuple

import numpy as np

from packmix.kernels.arrays import Floats, slices
from packmix.schemas.limits import MAX_PCA_WIDTH

from ...progress import report
from ...summaries.held_out import hold_out_rows
from .assembly import RowLayout
from .bases import Basis, HeldOutStats, equal_weights, held_out_stats, principal_bases, spreads_of
from .clusters import Clusters, tight_centres
from .coder import MOST_CENTRE_BITS, RowCoder
from .components import MOST_GAIN_BITS
from .levels import share_code_bits
from .metric import Metric
from .wide import WideRows, without_leading_axes

# Past this, a product of small rotations is tried, and one basis only with the same centres.
WIDE = 1024
_HELD_SHARE = 1 / 8
_ROWS_PER_CENTRE = 16
_SEARCHED_FEATURES = 2048
_JUDGED_FEATURES, _JUDGED_ROWS = 2048, 1024
_MOST_BASES = 16
# Of all bases together, which bounds the codec file and the work of a decoder on a device.
_MOST_BASIS_VALUES = 2_500_000
_LEAST_ROWS_PER_BASIS = 64
# To be worth their size, centres must bring the error down to this share, and then bases to this.
_WORTH_CENTRES = 0.99
_WORTH_BASES = 0.955
# So must one whole basis, beside a product of small ones.
_WORTH_WHOLE_BASIS = 0.975
_LONG_ROW_BITS = 128
# In a row of this many bits, a centre is worth having for one long row that the sample caught.
_AMPLE_ROW_BITS = 512
_FINE_CODE_BITS = 5


class _Trial(NamedTuple):
    # The held-out error, raised for what the coder costs.
    score: float
    error: float
    finish: Callable[[], RowCoder]


@dataclass(frozen=True)
class CoderDesigner:
    layout: RowLayout
    metric: Metric
    shape: tuple[int, ...] = ()
    # Far longer rows, at the usual length. Their errors grow back with them.
    long_rows: Floats | None = None

    def fit(self, sample: Floats) -> tuple[RowCoder, float]:
        """Takes finite rows in random order, and changes them. Also returns the held-out error."""
        rows, by_score = self.layout.to_fit(sample), attrgetter("score")
        held, rest = hold_out_rows(rows, math.ceil(len(rows) * _HELD_SHARE), in_place=True)
        rest = rest if len(rows) > 2 else rows
        options = self._clusterings(rest)
        if not self._is_wide:
            trials = [t for each in options for t in self._whole_bases(each, rest, held, rows)]
        else:
            clusters = _most_promising(list(options), rest, held)
            trials = [self._product(clusters, rest, held)]
            if rows.shape[1] <= MAX_PCA_WIDTH:
                trials += self._whole_bases(clusters, rest, held, rows)
        best = min(trials, key=by_score)
        return best.finish(), best.error

    @property
    def _is_wide(self) -> bool:
        layout = self.layout
        is_roomy = len(layout.varied) > WIDE and layout.budget >= 2 * _LONG_ROW_BITS
        return is_roomy or len(layout.low) > MAX_PCA_WIDTH

    @cached_property
    def _varied_metric(self) -> Metric:
        return self.metric.among(self.layout.varied)

    @cached_property
    def _long_centres(self) -> Floats:
        """Long rows are often much alike, as the first tokens of texts are."""
        if self.long_rows is None:
            return self.layout.low[None][:0]
        least = 1 if self.layout.budget >= _AMPLE_ROW_BITS else 3
        return tight_centres(self.layout.to_fit(self.long_rows.copy()), least)

    def _with_long_centres(self, clusters: Clusters) -> Clusters:
        return clusters.including(self._long_centres, _SEARCHED_FEATURES)

    def _clusterings(self, rows: Floats) -> Iterator[Clusters]:
        yield self._with_long_centres(Clusters.single(rows))
        count, width = len(rows), len(self.layout.varied)
        most = (count // _ROWS_PER_CENTRE).bit_length() - 1
        if (bits := min(MOST_CENTRE_BITS, self.layout.budget // 2, most)) < 1:
            return
        if (centres := 2**bits - len(self._long_centres)) < 2 or not width:
            return
        report("the centres of trellis")
        bases = min(
            1 if self._is_wide else _MOST_BASES,
            _MOST_BASIS_VALUES // rows.shape[1] ** 2,
            count // max(width, _LEAST_ROWS_PER_BASIS),
        )
        partitions = min(bases if bases > 1 else _MOST_BASES, centres)
        clusters = self._with_long_centres(
            Clusters.fit(rows, partitions, centres, _SEARCHED_FEATURES)
        )
        yield clusters.unpartitioned()
        if bases > 1 and clusters.partitions.any():
            yield clusters

    @property
    def _far_bits(self) -> int:
        """What a far row spends on its size and second gain."""
        return self.layout.size.bits + MOST_GAIN_BITS if self.layout.size else 0

    def _trial(self, coder: RowCoder, clusters: Clusters, held: Floats) -> _Trial:
        given = self.layout.as_given(held)
        error = self.metric.mean_error(coder.decode(coder.encode(given)) - given)
        worth = _WORTH_CENTRES if len(clusters.centres) > 1 + len(self._long_centres) else 1
        worth *= _WORTH_BASES if len(coder.axes) > 1 else 1
        worth *= _WORTH_WHOLE_BASIS if coder.detail is None else 1
        return _Trial(error / worth, error, lambda: coder)

    def _whole_bases(
        self, clusters: Clusters, rest: Floats, held: Floats, every: Floats
    ) -> Iterator[_Trial]:
        """The one that wins is fitted again on `every` row."""
        layout = self.layout

        def basis_of(clusters: Clusters, rows: Floats) -> Basis:
            report("the principal axes of trellis")
            return principal_bases(clusters.residuals(rows, layout.varied), self._varied_metric)

        def refit(rows: Floats, gain_bits: int) -> RowCoder:
            moved = self._with_long_centres(clusters.moved_to(rows))
            basis = basis_of(moved, rows)
            measured = held_out._replace(spreads=spreads_of(basis, held_out.variances))
            return layout.coder(moved, basis, measured, gain_bits)

        basis = basis_of(clusters, rest)
        held_out = held_out_stats(basis, clusters.residuals(held, layout.varied))
        for bits in self._gain_lengths(clusters, held_out):
            trial = self._trial(layout.coder(clusters, basis, held_out, bits), clusters, held)
            yield trial._replace(finish=partial(refit, every, bits))

    def _product(self, clusters: Clusters, rest: Floats, held: Floats) -> _Trial:
        """A few axes take the row's first bytes, and a product of small rotations the others."""
        report("the leading axes of trellis")
        layout = self.layout
        wide = WideRows(self.shape, layout.low < layout.high, layout.budget, self.metric)
        left, held_left = (clusters.residuals(rows)[0] for rows in (rest, held))
        left *= equal_weights(left)
        basis, bits = wide.leading_axes(left, held_left)
        held_out = held_out_stats(basis, [held_left])
        axes, duals = basis.axes[..., layout.varied], basis.duals[..., layout.varied]
        gain_bits = self._gain_lengths(clusters, held_out)[-1]
        size = -(-(max(bits, self._far_bits) + clusters.bits + gain_bits) // 8)
        first = replace(layout, row_bytes=min(size, layout.row_bytes))
        coder = first.coder(clusters, basis._replace(axes=axes, duals=duals), held_out, gain_bits)
        if size < layout.row_bytes:
            report("the small rotations of trellis")
            for rows, out in ((rest, left), (held, held_left)):
                for part in slices(len(rows), 256):
                    report()
                    given = layout.as_given(rows[part])
                    out[part] = (given - coder.decode(coder.encode(given))) * layout.scale
            left *= equal_weights(left)
            last = replace(layout, row_bytes=layout.row_bytes - size)
            detail = last.detail_coder(wide.rotate(left, held_left), held_left)
            coder = replace(coder, row_bytes=layout.row_bytes, detail=detail)
        return self._trial(coder, clusters, held)

    def _gain_lengths(self, clusters: Clusters, held_out: HeldOutStats) -> list[int]:
        """Returns the lengths to try. Rare rows need a gain even if no held-out row does."""
        left = self.layout.budget - clusters.bits
        if left >= _LONG_ROW_BITS:
            return [MOST_GAIN_BITS]
        lengths = [bits for bits in (2, 3, 4) if bits <= left // 3]
        lengths += [MOST_GAIN_BITS] * (left >= _LONG_ROW_BITS // 2)
        # Between centres, fine levels span far less than the rows do.
        is_fine = share_code_bits(held_out.variances, left).max(initial=0) >= _FINE_CODE_BITS
        needs_gain = left >= _LONG_ROW_BITS // 2 or (is_fine and len(clusters.centres) > 1)
        return lengths if (needs_gain or self.layout.size) and lengths else [0, *lengths]


def _most_promising(options: list[Clusters], rest: Floats, held: Floats) -> Clusters:
    """Judges centres on a few features, by what they leave that leading axes would not take."""
    features = np.arange(0, rest.shape[1], -(-rest.shape[1] // _JUDGED_FEATURES))

    def leaves(clusters: Clusters) -> float:
        rows, new = (clusters.residuals(each, features)[0] for each in (rest[:_JUDGED_ROWS], held))
        squares = np.square(without_leading_axes(rows * equal_weights(rows), new)[1])
        # Rows count alike, and so do features, since each takes bits by its logarithm.
        scaled = squares / (np.square(rest[:_JUDGED_ROWS, features]).mean(axis=0) + 1e-30)
        return float(np.log(scaled.mean(axis=1) + 1e-9).mean())

    return min(options, key=leaves) if len(options) > 1 else options[0]
