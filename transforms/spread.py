"""Deals a launcher's list of work out to workers."""

from collections.abc import Iterable, Sequence
from typing import Any

import apache_beam as beam


class Spread(beam.PTransform):
    """Emits each item once, after a shuffle that lets workers share them.

    Keying by position makes the local runner deal the items in turn, which balances a list that
    is sorted by size.
    """

    def __init__(self, items: Sequence[Any]) -> None:
        super().__init__()
        self._items = items

    def expand(self, begin: beam.pvalue.PBegin) -> beam.PCollection[Any]:
        return (
            begin
            | beam.Create([_Items(self._items)], reshuffle=False)
            | beam.FlatMap(_numbered)
            | beam.GroupByKey()
            | beam.FlatMap(_only_value)
        )


class _Items:
    """Hides the items from Beam's type inference, and lets them share what they have in common."""

    def __init__(self, items: Sequence[Any]) -> None:
        self.items = items


def _numbered(items: _Items) -> Iterable[tuple[int, _Items]]:
    return ((position, _Items([item])) for position, item in enumerate(items.items))


def _only_value(group: tuple[int, Iterable[_Items]]) -> Iterable[Any]:
    return next(iter(group[1])).items
