"""A job's TensorFlow Transform step. Jobs without one never import TensorFlow."""

import hashlib
import importlib.metadata
import os
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

import pyarrow as pa

from ..schemas.errors import JobError
from ..schemas.job import Job
from ..storage.location import Location
from ..storage.transform_fn import SavedTransformFn
from .user_function import UserFunction

if TYPE_CHECKING:
    from ..transforms.tft_signature import Signature

# Runs one pipeline, and hands its argument the train batches to add steps to.
RunOnTrain = Callable[[Callable[[Any], None]], None]


def preprocessing_digest(job: Job) -> str:
    """Identifies the job's preprocessing for the build's fingerprint; empty if it has none."""
    if not (job.transform_fn or job.preprocessing_fn):
        return ""
    version = _require_tft()
    if job.transform_fn:
        content = SavedTransformFn.find(Location(job.transform_fn)).digest()
    else:
        content = UserFunction.find(job.preprocessing_fn or "").digest()
    return hashlib.sha256(f"{version} {content}".encode()).hexdigest()


@dataclass(frozen=True)
class Preprocessing:
    """A function to analyze, or a saved transform_fn, bound to the job's input."""

    signature: "Signature"
    schema: pa.Schema
    input_columns: tuple[str, ...]
    origin: Callable[..., Any] | SavedTransformFn

    def prepare(self, folder: Location, run: RunOnTrain) -> None:
        """Leaves the transform_fn, and nothing else, in `folder`."""
        from ..transforms.tft_analysis import analyze

        if isinstance(self.origin, SavedTransformFn):
            self.origin.copy_to(folder)
        else:
            analyze(self.origin, self.signature, folder, run)

    def apply(self, folder: Location) -> Any:
        """Returns the PTransform that turns input batches into batches of `schema`."""
        from ..transforms.tft import ApplyTransformFn

        return ApplyTransformFn(folder, self.signature, self.schema)


def load_preprocessing(
    job: Job, input_schema: pa.Schema, keep: Sequence[str]
) -> Preprocessing | None:
    """Loads the job's preprocessing, or returns None if it has none.

    A `transform_fn` takes the place of a `preprocessing_fn`. The input columns in `keep` are
    carried through, unless the function has an output of the same name.
    """
    if not (job.transform_fn or job.preprocessing_fn):
        return None
    _require_tft()
    os.environ.setdefault("TF_CPP_MIN_LOG_LEVEL", "2")
    from ..transforms import tft_signature

    origin: Callable[..., Any] | SavedTransformFn
    if job.transform_fn:
        origin = SavedTransformFn.find(Location(job.transform_fn))
        signature = tft_signature.read_signature(origin, input_schema)
    else:
        origin, module = UserFunction.find(job.preprocessing_fn or "").load()
        declared = getattr(module, "FEATURE_SPEC", {})
        signature = tft_signature.trace_signature(origin, input_schema, declared)

    wanted = {*signature.unchanged, *keep} - set(signature.outputs.names)
    carried = [field for field in input_schema if field.name in wanted]
    # Globs expand in schema order, so outputs that replace a column take its place.
    position = {name: index for index, name in enumerate(input_schema.names)}
    fields = sorted(
        [*carried, *signature.outputs],
        key=lambda field: (position.get(field.name, len(position)), field.name),
    )
    read = wanted | {*signature.analyzed, *signature.fed}
    input_columns = tuple(name for name in input_schema.names if name in read)
    return Preprocessing(signature, pa.schema(fields), input_columns, origin)


def _require_tft() -> str:
    try:
        return importlib.metadata.version("tensorflow-transform")
    except importlib.metadata.PackageNotFoundError:
        raise JobError(
            "`preprocessing_fn` and `transform_fn` need TensorFlow Transform; "
            "run: pip install 'packmix[tft]'"
        ) from None
