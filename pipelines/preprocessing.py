"""A job's TensorFlow Transform step. Jobs without one never import TensorFlow."""

from collections.abc import Sequence
from typing import Any

import pyarrow as pa

from ..schemas.errors import JobError
from ..schemas.job import Job


def preprocessing_digest(job: Job) -> str:
    """Identifies the job's preprocessing for the build's fingerprint; empty if it has none."""
    if job.preprocessing_fn or job.transform_fn:
        raise JobError("this version cannot run `preprocessing_fn` or `transform_fn`")
    return ""


def load_preprocessing(job: Job, input_schema: pa.Schema, keep: Sequence[str]) -> Any:
    """Loads the job's preprocessing, or returns None if it has none."""
    preprocessing_digest(job)
    return None
