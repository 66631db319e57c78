"""Decides each row's split and source, and whether a filter drops it."""

from collections.abc import Mapping
from dataclasses import dataclass
from typing import NamedTuple

import numpy as np
import numpy.typing as npt
import pyarrow as pa

from ..mixing.hashing import hash_values
from ..mixing.weights import Key
from ..schemas.columns import TABLE
from ..schemas.errors import InputError, JobError, suggest
from ..schemas.job import Condition, Job, MixSpec
from .filters import passes, passes_all

Codes = npt.NDArray[np.int64]

_DEFAULT_SPLIT_COLUMN = "split"


class Cell(NamedTuple):
    """The rows of one split and source. Rows that a filter drops have the split None."""

    split: str | None
    key: Key


@dataclass(frozen=True)
class Classifier:
    train: str
    split_column: str | None
    hash_column: str | None
    fractions: Mapping[str, float]
    by: tuple[str, ...]
    size_column: str | None
    # By table name.
    filters: Mapping[str | None, tuple[Condition, ...]]
    train_filter: tuple[Condition, ...]

    def table_of(self, constants: Mapping[str, str | None]) -> str | None:
        return None if None in self.filters else constants[TABLE]

    def all_columns(self) -> list[str]:
        conditions = [*self.train_filter, *(c for each in self.filters.values() for c in each)]
        names = [self.split_column, self.hash_column, self.size_column, *self.by]
        return [name for name in names if name] + [condition.column for condition in conditions]

    def columns(self, constants: Mapping[str, str | None]) -> list[str]:
        """Returns the columns that decide the cells and sizes of a piece with these constants."""
        names = [self.split_column, self.hash_column, *self.by]
        names += [condition.column for condition in self.filters[self.table_of(constants)]]
        if self.may_be_train(constants):
            names += [self.size_column, *(condition.column for condition in self.train_filter)]
        return [name for name in dict.fromkeys(names) if name is not None]

    def may_be_train(self, constants: Mapping[str, str | None]) -> bool:
        return constants.get(self.split_column or "", self.train) == self.train

    def is_all_train(self, constants: Mapping[str, str | None]) -> bool:
        if self.split_column:
            return constants.get(self.split_column) == self.train
        return self.hash_column is None

    def classify(
        self, batch: pa.RecordBatch, table: str | None, origin: str
    ) -> tuple[Codes, list[Cell]]:
        """Returns each row's index in a list of the batch's distinct cells."""
        kept = passes_all(self.filters[table], batch)
        split, splits = self._splits(batch, kept, origin)
        if self.train_filter and self.train in splits:
            is_train = split == splits.index(self.train)
            kept &= ~is_train | passes_all(self.train_filter, batch)
        codes = np.where(kept, split, len(splits))
        found: list[Key] = [(name,) for name in [*splits, None]]
        for name in self.by:
            level, values = _distinct(batch.column(name), name, origin)
            pairs, codes = np.unique(codes * len(values) + level, return_inverse=True)
            parents, children = np.divmod(pairs, len(values))
            found = [(*found[p], values[c]) for p, c in zip(parents, children, strict=True)]
        return codes, [Cell(values[0], values[1:]) for values in found]

    def _splits(
        self, batch: pa.RecordBatch, kept: npt.NDArray[np.bool_], origin: str
    ) -> tuple[Codes, list[str | None]]:
        name = self.split_column or self.hash_column
        if name is None:
            return np.zeros(batch.num_rows, np.int64), [self.train]
        column = batch.column(name)
        if column.null_count and column.filter(kept).null_count:
            raise InputError(
                f"{origin}: column {name!r} decides the split, but has nulls; fill them, or drop "
                f'those rows with input.filter: [[{name}, "!=", null]]'
            )
        if self.split_column:
            return _distinct(column, name, origin)
        # Train first and then by name, so that the order of the job's keys changes nothing.
        splits = sorted(self.fractions, key=lambda split: (split != self.train, split))
        edges = np.cumsum([self.fractions[split] for split in splits])
        uniform = (hash_values(column) >> 11) * 2.0**-53
        return np.searchsorted(edges / edges[-1], uniform, "right"), list(splits)


def _distinct(column: pa.Array, name: str, origin: str) -> tuple[Codes, list[str | None]]:
    """Numbers a column's values by their text."""
    try:
        encoded = column.cast(pa.large_string()).dictionary_encode(null_encoding="encode")
    except pa.ArrowException:
        raise InputError(
            f"{origin}: column {name!r} names a source or split, but its {column.type} values are "
            "not text or numbers; use another column"
        ) from None
    return encoded.indices.to_numpy().astype(np.int64), encoded.dictionary.to_pylist()


def make_classifier(job: Job, schema: pa.Schema) -> Classifier:
    """Checks the job's split, mix and filter columns against the input's schema."""
    mix = MixSpec() if job.mix == "none" else job.mix
    by = mix.by or ((TABLE,) if job.input.sources else ())
    split = None if job.split == "none" else job.split
    split_column = None if split is None or split.hash else split.column or _DEFAULT_SPLIT_COLUMN
    if split_column == _DEFAULT_SPLIT_COLUMN and split_column not in schema.names:
        split_column = None
    filters = {name: table.filter for name, table in job.input.tables().items()}
    classifier = Classifier(
        train=job.train_split,
        split_column=split_column,
        hash_column=split.hash if split else None,
        fractions=split.fractions if split else {},
        by=by,
        size_column=mix.size.column,
        filters=filters,
        train_filter=mix.filter,
    )
    for name in by:
        _scalar_type(schema, name, "mix.by")
    if split_column:
        _scalar_type(schema, split_column, "split.column")
    if classifier.hash_column:
        _scalar_type(schema, classifier.hash_column, "split.hash")
    if mix.size.column:
        kind = _scalar_type(schema, mix.size.column, "mix.size.column")
        numeric = (pa.types.is_integer, pa.types.is_floating, pa.types.is_decimal)
        if not any(test(kind) for test in (*numeric, pa.types.is_duration)):
            raise JobError(f"mix.size.column {mix.size.column!r} is {kind}; name a numeric column")
    conditions = [("input.filter", c) for table in filters.values() for c in table]
    for where, condition in conditions + [("mix.filter", c) for c in mix.filter]:
        passes(condition, pa.nulls(1, _scalar_type(schema, condition.column, where)))
    return classifier


def _scalar_type(schema: pa.Schema, name: str, where: str) -> pa.DataType:
    if name not in schema.names:
        raise JobError(f"{where}: the input has no column {name!r}; {suggest(name, schema.names)}")
    kind = schema.field(name).type
    if pa.types.is_nested(getattr(kind, "storage_type", kind)):
        raise JobError(f"{where}: column {name!r} is {kind}; name a column of text or numbers")
    return kind.value_type if pa.types.is_dictionary(kind) else kind
