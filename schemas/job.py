"""The job: what to read, pack and mix, and where to write it.

Job files give every scalar as text, so that `no` and `007` stay as typed; these models convert.
"""

from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ByteSize,
    ConfigDict,
    Field,
    model_validator,
)

from .limits import MAX_ROWS, MAX_SHARD_BYTES

Scheme = Literal["auto", "global", "uniform", "quantile", "pca"]
Missing = Literal["auto", "reserve", "impute"]
Operator = Literal["==", "!=", "<", "<=", ">", ">=", "in", "not in"]


def _as_tuple(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else (value,)


def _as_text(value: Any) -> Any:
    """Spells a JSON or Python scalar as Arrow does when it casts one to a string."""
    if isinstance(value, bool):
        return str(value).lower()
    return str(value) if isinstance(value, int | float) else value


def _distinct(names: tuple[str, ...]) -> tuple[str, ...]:
    seen: set[str] = set()
    for name in names:
        if name in seen:
            raise ValueError(f"{name!r} is listed twice; remove one")
        seen.add(name)
    return names


Text = Annotated[str, BeforeValidator(_as_text)]
Name = Annotated[str, Field(min_length=1), BeforeValidator(_as_text)]
Names = Annotated[tuple[Name, ...], BeforeValidator(_as_tuple), AfterValidator(_distinct)]
Count = Annotated[int, Field(ge=1, le=MAX_ROWS)]
Fraction = Annotated[float, Field(ge=0, le=1)]


class Spec(BaseModel):
    """An immutable part of a job, in which unknown keys are errors."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)


class Condition(Spec):
    """One filter condition, written `[column, operator, value]`."""

    column: Name
    operator: Operator
    values: Annotated[tuple[Text | None, ...], BeforeValidator(_as_tuple)]

    @model_validator(mode="before")
    @classmethod
    def _from_triple(cls, given: Any) -> Any:
        if isinstance(given, dict | cls):
            return given
        if not isinstance(given, list | tuple) or len(given) != 3:
            raise ValueError(
                "a filter is a list of [column, operator, value] conditions, "
                "such as [[corpus, in, [news, chat]]]"
            )
        column, operator, values = given
        return {
            "column": column,
            "operator": "==" if operator == "=" else operator,
            "values": values,
        }

    @model_validator(mode="after")
    def _check_values(self) -> Self:
        if self.operator not in ("in", "not in") and len(self.values) != 1:
            raise ValueError(f"{self.operator!r} takes one value; use 'in' for a list")
        if self.operator in ("<", "<=", ">", ">=") and self.values[0] is None:
            raise ValueError(f"{self.operator!r} cannot compare with null; use '==' or '!='")
        return self


class Limit(Spec):
    """How much of a table a trial reads. A bare number means rows."""

    files: Count | None = None
    rows: Count | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_number(cls, given: Any) -> Any:
        return given if isinstance(given, dict | cls) else {"rows": given}


class Chunking(Spec):
    """How Kaldi utterances are cut into sequential overlapping chunks."""

    size: Count = 200
    overlap: Annotated[float, Field(ge=0, lt=1)] = 0.1
    drop_last: bool = False


class TableSpec(Spec):
    """One input table. A bare path, or a list of them, stands for `{path: ...}`."""

    path: Names = ()
    format: Literal["auto", "parquet", "orca", "kaldi-egs", "kaldi-data"] = "auto"
    filter: tuple[Condition, ...] = ()
    limit: Limit | None = None
    allow_missing: Names = ()
    train_table: Name | None = None
    valid_table: Name | None = None
    ark_root: Name | None = None
    chunk: Chunking | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_paths(cls, given: Any) -> Any:
        return given if isinstance(given, dict | TableSpec) else {"path": given}


class InputSpec(TableSpec):
    """One table, or several named ones that inherit the settings given beside `sources`."""

    sources: dict[Name, TableSpec] = {}

    @model_validator(mode="after")
    def _check_paths(self) -> Self:
        if bool(self.path) == bool(self.sources):
            raise ValueError("give either `path` or `sources`")
        for name, table in self.sources.items():
            if not table.path:
                raise ValueError(f"source {name!r} needs a `path`")
        return self

    def tables(self) -> dict[str | None, TableSpec]:
        """Returns the tables sorted by name. A lone unnamed table has the name None."""
        shared = {key: getattr(self, key) for key in TableSpec.model_fields}
        if not self.sources:
            return {None: TableSpec(**shared)}
        tables: dict[str | None, TableSpec] = {}
        for name, table in sorted(self.sources.items()):
            own = {key: value for key, value in table if value != getattr(_DEFAULTS, key)}
            own["filter"] = self.filter + table.filter
            own["allow_missing"] = tuple(dict.fromkeys(self.allow_missing + table.allow_missing))
            tables[name] = TableSpec(**{**shared, **own})
        return tables


_DEFAULTS = TableSpec.model_construct()


class SplitSpec(Spec):
    """Assigns rows to splits by a column, or by the hash of one."""

    column: Name | None = None
    train: Name = "train"
    hash: Name | None = None
    fractions: dict[Name, Fraction] = {}

    @model_validator(mode="after")
    def _check_hash(self) -> Self:
        if self.hash and self.column:
            raise ValueError("give either `column` or `hash`")
        if bool(self.hash) != bool(self.fractions):
            raise ValueError("`hash` and `fractions` go together; give both")
        if self.fractions and abs((total := sum(self.fractions.values())) - 1) > 1e-9:
            raise ValueError(f"`fractions` add up to {total:g}; make them add up to 1")
        if self.fractions and not self.fractions.get(self.train):
            raise ValueError(f"`fractions` needs a share for the train split, {self.train!r}")
        return self


class QualityLimits(Spec):
    """Limits that stop a build from being published."""

    min_db: float | None = None
    max_rank_error: Fraction | None = None
    max_saturated: Fraction | None = None
    max_missing: Fraction | None = None
    max_drift: Fraction | None = None


class PackSpec(Spec):
    """A group of columns that is packed into one binary column."""

    columns: Annotated[Names, Field(min_length=1)]
    name: Name | None = None
    bits: Annotated[int, Field(ge=1, le=8)] = 8
    scheme: Scheme = "auto"
    missing: Missing = "auto"
    quality: QualityLimits = Field(default_factory=QualityLimits)


class SizeSpec(Spec):
    """What a source's size is: its rows (the default), a summed column or a summary table."""

    column: Name | None = None
    summary: Name | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_word(cls, given: Any) -> Any:
        if isinstance(given, dict | cls):
            return given
        if given != "rows":
            raise ValueError("write `rows`, `{column: NAME}` or `{summary: FILE}`")
        return {}


class MixSpec(Spec):
    """How the train split is mixed."""

    by: Names = ()
    beta: Annotated[tuple[Annotated[float, Field(ge=0)], ...], BeforeValidator(_as_tuple)] = ()
    size: SizeSpec = Field(default_factory=SizeSpec)
    weights: dict[Text, Any] | None = None
    filter: tuple[Condition, ...] = ()
    rows: Count | Literal["all"] | None = None
    max_passes: Annotated[float, Field(gt=0)] | None = None
    round: Annotated[int, Field(ge=0, le=10**9)] = 0

    @model_validator(mode="after")
    def _check_weighting(self) -> Self:
        if self.weights is not None and (self.beta or self.size != SizeSpec()):
            raise ValueError("`weights` replaces `beta` and `size`; keep one or the other")
        return self


class ShardSpec(Spec):
    """The size and format of shard files."""

    rows: Count | None = None
    bytes: Annotated[ByteSize, Field(ge=1, le=MAX_SHARD_BYTES)] | None = None
    format: Literal["parquet", "tfrecord"] = "parquet"

    @model_validator(mode="after")
    def _check_size(self) -> Self:
        if self.rows and self.bytes:
            raise ValueError("give either `rows` or `bytes`")
        return self


def _one_or_many(given: Any) -> Any:
    return (given,) if isinstance(given, dict | PackSpec) else given


class Job(Spec):
    """Everything that decides a build's bytes."""

    input: InputSpec
    output: Name
    seed: Annotated[int, Field(ge=0, lt=2**64)] = 0
    columns: Names | None = None
    key: Name | None = None
    split: SplitSpec | Literal["none"] = Field(default_factory=SplitSpec)
    preprocessing_fn: Name | None = None
    transform_fn: Name | None = None
    pack: Annotated[tuple[PackSpec, ...], BeforeValidator(_one_or_many)] = ()
    codecs_from: Name | None = None
    quality: QualityLimits = Field(default_factory=QualityLimits)
    mix: MixSpec | Literal["none"] = Field(default_factory=MixSpec)
    shards: ShardSpec = Field(default_factory=ShardSpec)

    @property
    def train_split(self) -> str:
        return "train" if self.split == "none" else self.split.train
