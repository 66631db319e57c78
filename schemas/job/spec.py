"""The job: what to read, pack and mix, and where to write it.

Job files give every scalar as text, so that `no` and `007` stay as typed; these models convert.
"""

import re
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    create_model,
    model_validator,
)
from pydantic_core import PydanticCustomError

from ..errors import suggest
from ..limits import MAX_ROWS, MAX_SOURCES, MAX_SPLITS, MAX_STAGES
from ..notices import HARM
from ..registry import FORMATS, SCHEMES
from .values import (
    Bits,
    Count,
    Fraction,
    Name,
    Names,
    ShardBytes,
    Text,
    as_tuple,
    one_of,
    or_rows,
    or_word,
)

Missing = Literal["auto", "reserve", "impute"]
Operator = Literal["==", "!=", "<", "<=", ">", ">=", "in", "not in"]


class Spec(BaseModel):
    """An immutable part of a job, in which unknown keys are errors."""

    model_config = ConfigDict(extra="forbid", frozen=True, allow_inf_nan=False, defer_build=True)

    @model_validator(mode="before")
    @classmethod
    def _check_keys(cls, given: Any) -> Any:
        """Runs after a subclass has expanded its short form. A null stands for the default."""
        if not isinstance(given, dict):
            return given
        fields = cls.model_fields
        for key in given:
            if key not in fields:
                problem = f"unknown key {key!r}; {_hint_for_key(str(key), cls)}"
                raise PydanticCustomError("unknown_key", "{text}", {"key": key, "text": problem})
        return {key: value for key, value in given.items() if value is not None}


class Condition(Spec):
    """One filter condition, written `[column, operator, value]`."""

    column: Name
    operator: Operator
    values: Annotated[tuple[Text | None, ...], BeforeValidator(as_tuple)]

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
            "values": as_tuple(values),
        }

    @model_validator(mode="after")
    def _check_values(self) -> Self:
        if self.operator not in ("in", "not in") and len(self.values) != 1:
            raise ValueError(f"{self.operator!r} takes one value; use 'in' for a list")
        if self.operator in ("<", "<=", ">", ">=") and self.values[0] is None:
            raise ValueError(f"{self.operator!r} cannot compare with null; use '==' or '!='")
        return self


def _as_conditions(given: Any) -> Any:
    """Lets a lone condition stand without the outer list."""
    return (given,) if isinstance(given, str) or _starts_with_text(given) else given


def _starts_with_text(given: Any) -> bool:
    return isinstance(given, list | tuple) and bool(given) and isinstance(given[0], str)


Filter = Annotated[tuple[Condition, ...], BeforeValidator(_as_conditions)]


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
    format: Annotated[str, one_of(FORMATS, "auto")] = "auto"
    filter: Filter = ()
    limit: Limit | None = None
    allow_missing: Names = ()
    version: Name | None = None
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
        if len(self.sources) > MAX_SOURCES:
            raise ValueError(f"there are more than {MAX_SOURCES:,} `sources`; join some")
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


# A class body cannot name a field `from`, and an alias would not be what dumps and messages use.
_FROM: dict[str, Any] = {"from": (Literal["names"] | None, None)}


class SplitSpec(create_model("_From", __base__=Spec, **_FROM)):  # type: ignore[misc]
    """Assigns rows to splits by a column, by the hash of one, or by their files' names."""

    column: Name | None = None
    train: Name = "train"
    hash: Name | None = None
    fractions: dict[Name, Fraction] = Field(default_factory=dict)

    @property
    def from_names(self) -> bool:
        return getattr(self, "from") is not None

    @model_validator(mode="after")
    def _check_hash(self) -> Self:
        if self.from_names and (self.hash or self.column):
            raise ValueError("`from` takes the place of `column` and `hash`; keep one")
        if self.hash and self.column:
            raise ValueError("give either `column` or `hash`")
        if bool(self.hash) != bool(self.fractions):
            raise ValueError("`hash` and `fractions` go together; give both")
        if len(self.fractions) > MAX_SPLITS:
            raise ValueError(f"`fractions` names more than {MAX_SPLITS:,} splits; join some")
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
    min_feature_db: float | None = None
    min_feature_bits: Annotated[float, Field(ge=0, le=8)] | None = None

    @property
    def bound_precision(self) -> bool:
        """Tells whether it has a limit that more bits would help to meet."""
        limits = self.min_db, self.max_rank_error, self.min_feature_db, self.min_feature_bits
        return any(limit is not None for limit in limits)

    def under(self, own: "QualityLimits") -> Self:
        """Returns these limits, with those that a group sets in their place."""
        return self.model_copy(update=own.model_dump(exclude_none=True))


class Importance(Spec):
    """How a row's bits are shared among its features."""

    label: Name | None = None
    weights: dict[Name, Annotated[float, Field(ge=0)]] | None = None
    gradients: Name | None = None

    @model_validator(mode="after")
    def _check_one(self) -> Self:
        if sum(map(bool, (self.label, self.weights, self.gradients))) != 1:
            raise ValueError(
                "give one of `label: COLUMN`, `weights: {COLUMN: NUMBER}` and `gradients: FILE`"
            )
        return self

    def portable(self) -> Self:
        """Knows a file by its name alone, so that a codec is the same wherever its job lies."""
        name = self.gradients and re.split(r"[/\\]", self.gradients)[-1]
        return self.model_copy(update={"gradients": name})


def _best_is_auto(scheme: str) -> str:
    return "auto" if scheme == "best" else scheme


class PackSpec(Spec):
    """A group of columns that is packed into one binary column."""

    columns: Annotated[Names, Field(min_length=1)]
    name: Name | None = None
    bits: Bits = 8
    scheme: Annotated[str, one_of(SCHEMES), AfterValidator(_best_is_auto)] = "auto"
    missing: Missing = "auto"
    quality: QualityLimits = Field(default_factory=QualityLimits)
    importance: Importance | None = None
    min_bits: Annotated[int, Field(ge=0, le=8)] = 0

    @model_validator(mode="after")
    def _check_importance(self) -> Self:
        if self.min_bits and not self.importance:
            raise ValueError("`min_bits` limits what `importance` may take; give both, or neither")
        if self.min_bits and self.importance and self.importance.gradients:
            raise ValueError("`gradients` gives bits to directions, not features; drop `min_bits`")
        if self.bits != "auto" and self.min_bits > self.bits:
            raise ValueError("`min_bits` is more than `bits`, which is the average; lower it")
        return self


class SizeSpec(Spec):
    """What a source's size is: its rows (the default), a summed column or a summary table."""

    column: Name | None = None
    summary: Name | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_word(cls, given: Any) -> Any:
        return or_rows(given, "`rows`, `{column: NAME}` or `{summary: FILE}`")


class UnitSpec(Spec):
    """What shares are shares of: rows (the default), or a column's sum."""

    column: Name | None = None

    @model_validator(mode="before")
    @classmethod
    def _from_word(cls, given: Any) -> Any:
        return or_rows(given, "`rows` or `{column: NAME}`")


Betas = Annotated[tuple[Annotated[float, Field(ge=0)], ...], BeforeValidator(as_tuple)]
Passes = Annotated[float, Field(gt=0)]


class Weighting(Spec):
    """How rows are shared among sources. What it leaves out comes from the mix around it."""

    beta: Betas = ()
    size: SizeSpec | None = None
    weights: dict[Text, Any] | None = None
    unit: UnitSpec | None = None
    max_passes: Passes | None = None

    @model_validator(mode="after")
    def _check_weighting(self) -> Self:
        size = self.size or SizeSpec()
        if size.column and size.summary:
            raise ValueError("`size` takes either `column` or `summary`; keep one")
        if self.weights is not None and (self.beta or size != SizeSpec()):
            raise ValueError("`weights` replaces `beta` and `size`; keep one or the other")
        return self


class StageSpec(Weighting):
    rows: Count


class Mixing(Weighting):
    """The keys of `mix` that a pool's loader takes too."""

    by: Names = ()
    rows: Count | Literal["all", "natural"] | None = None
    stages: Annotated[tuple[StageSpec, ...], Field(max_length=MAX_STAGES)] = ()

    @model_validator(mode="after")
    def _check_stages(self) -> Self:
        if self.stages and self.rows is not None:
            raise ValueError("each of `stages` has its own `rows`; remove the `rows` beside them")
        if sum(stage.rows for stage in self.stages) > MAX_ROWS:
            raise ValueError(f"`stages` add up to more than {MAX_ROWS:,} rows; shorten them")
        return self

    @property
    def wanted_rows(self) -> int | Literal["all", "natural"]:
        return self.rows or "natural"

    def summed_columns(self) -> dict[str, str]:
        """Returns each column that a `size` or `unit` names, with the first key that does."""
        found: dict[str, str] = {}
        for where, part in self._parts():
            for key, named in (("size", part.size), ("unit", part.unit)):
                if named and named.column:
                    found.setdefault(named.column, f"{where}.{key}.column")
        return found

    def summary_tables(self) -> dict[str, str]:
        """Returns each file that a `size` names, with the first key that does."""
        found: dict[str, str] = {}
        for where, part in self._parts():
            if part.size and part.size.summary:
                found.setdefault(part.size.summary, f"{where}.size.summary")
        return found

    def _parts(self) -> list[tuple[str, Weighting]]:
        return [("mix", self), *((f"mix.stages.{at}", s) for at, s in enumerate(self.stages))]


class MixSpec(Mixing):
    """How the train split is mixed, and when."""

    at: Literal["build", "load"] = "build"
    size: SizeSpec = Field(default_factory=SizeSpec)
    filter: Filter = ()
    round: Annotated[int, Field(ge=0, le=10**9)] | None = None

    @property
    def wanted_rows(self) -> int | Literal["all", "natural"]:
        """Later rounds, or a pool's later epochs, reach the rows that `natural` leaves out."""
        return self.rows or ("all" if self.at == "build" and self.round is None else "natural")

    @model_validator(mode="before")
    @classmethod
    def _check_size(cls, given: Any) -> Any:
        # `size: rows` is stored as no `size` at all, which under a `unit` means that unit.
        said = given if isinstance(given, dict) else {}
        stages = said["stages"] if isinstance(said.get("stages"), list) else []
        units = [part.get("unit") for part in (said, *stages) if isinstance(part, dict)]
        if said.get("size") == "rows" and any(unit not in (None, "rows") for unit in units):
            raise ValueError("with `unit`, sizes are in that unit too; remove `size: rows`")
        return given

    @model_validator(mode="after")
    def _check_round(self) -> Self:
        if self.at == "load" and self.round:
            raise ValueError("a pool holds every row, so it has no rounds; remove `round`")
        return self


class ShardSpec(Spec):
    """The size and format of shard files."""

    rows: Count | None = None
    bytes: ShardBytes | None = None
    format: Literal["parquet", "tfrecord"] = "parquet"

    @model_validator(mode="after")
    def _check_size(self) -> Self:
        if self.rows and self.bytes:
            raise ValueError("give either `rows` or `bytes`")
        return self


def _one_or_many(given: Any) -> Any:
    if isinstance(given, str) or _starts_with_text(given):
        raise ValueError("give groups of columns, such as [{columns: [embedding], bits: 4}]")
    return (given,) if isinstance(given, dict | PackSpec) else given


def _check_harm_kinds(given: Any) -> Any:
    for entry in (entries := as_tuple(given)):
        for kind in entry if isinstance(entry, dict) else [entry]:
            if not isinstance(kind, str) or kind not in HARM:
                raise ValueError(f"{kind!r} is not a kind of harm; {suggest(str(kind), HARM)}")
    return entries


Accepted = Annotated[tuple[str | dict[str, Names], ...], BeforeValidator(_check_harm_kinds)]


class Job(Spec):
    """Everything that decides a build's bytes."""

    input: InputSpec
    output: Name
    seed: Annotated[int, Field(ge=0, lt=2**64)] = 0
    columns: Names | None = None
    key: Name | None = None
    split: Annotated[SplitSpec | Literal["none"], or_word("none", "{column: NAME}")] = Field(
        default_factory=SplitSpec
    )
    preprocessing_fn: Name | None = None
    transform_fn: Name | None = None
    explode: Annotated[Names, AfterValidator(lambda names: tuple(dict.fromkeys(names)))] = ()
    pack: Annotated[tuple[PackSpec, ...], BeforeValidator(_one_or_many)] = ()
    codecs_from: Name | None = None
    quality: QualityLimits = Field(default_factory=QualityLimits)
    mix: Annotated[MixSpec | Literal["none"], or_word("none", "{by: [NAME]}")] = Field(
        default_factory=MixSpec
    )
    shards: ShardSpec = Field(default_factory=ShardSpec)
    accept: Accepted = ()

    @model_validator(mode="after")
    def _check_pool(self) -> Self:
        if self.is_pool and self.shards.format != "parquet":
            raise ValueError(
                "a pool is always Parquet; remove `shards.format`, and set it in a job that has "
                "this pool as its `input`"
            )
        return self

    @property
    def mixing(self) -> MixSpec:
        return MixSpec() if self.mix == "none" else self.mix

    @property
    def is_pool(self) -> bool:
        return self.mixing.at == "load"

    @property
    def train_split(self) -> str:
        return "train" if self.split == "none" else self.split.train


class _NoInput(InputSpec):
    @model_validator(mode="after")
    def _check_paths(self) -> Self:
        return self


class WriterJob(Job):
    """The job of a `Writer` or `WritePool`, whose rows come from the caller."""

    input: _NoInput = Field(default_factory=_NoInput)

    @model_validator(mode="before")
    @classmethod
    def _as_pool(cls, given: Any) -> Any:
        for key in ("input", "preprocessing_fn", "transform_fn"):
            if given.get(key) is not None:
                raise ValueError(f"a writer stores the rows that it is given; remove `{key}`")
        if isinstance(split := given.get("split"), dict) and split.get("from"):
            raise ValueError("written rows have no file names; give `split` a `column` or `hash`")
        mix = given.get("mix") or {}
        if mix == "none" or (isinstance(mix, dict) and mix.get("at") == "build"):
            raise ValueError(
                "a writer's output is always a pool; remove `mix: none` or `mix.at`. For "
                "pre-mixed shards, give that pool as another job's `input`"
            )
        return given | {"mix": mix | {"at": "load"}} if isinstance(mix, dict) else given


_SECTIONS: dict[str, type[Spec]] = {
    "at the top level": Job,
    "under `mix`": MixSpec,
    "under `input`": InputSpec,
    "in a group under `pack`": PackSpec,
    "under `split`": SplitSpec,
    "under `shards`": ShardSpec,
    "under `quality`": QualityLimits,
    "under `importance`": Importance,
    "under `mix.size`": SizeSpec,
    "under `input.chunk`": Chunking,
}


def _hint_for_key(key: str, spec: type[Spec]) -> str:
    if ":" in key:
        return "put a space after the colon"
    if key != key.strip():
        return "replace the no-break spaces around it with plain ones"
    homes = [place for place, section in _SECTIONS.items() if key in section.model_fields]
    return f"it belongs {' or '.join(homes)}" if homes else suggest(key, spec.model_fields)
