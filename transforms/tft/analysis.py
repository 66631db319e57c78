"""Runs a preprocessing function's analyzers, and saves the transform_fn.

TensorFlow Transform passes files between workers through TensorFlow's own filesystems. Where the
workers share none of those, as on a cluster that writes to S3, they store the analyzed columns in
the output, and one of them analyzes those in a local pipeline of its own.
"""

import os
import tempfile
import uuid
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from typing import Any

import apache_beam as beam
import pyarrow as pa
import tensorflow as tf
import tensorflow_transform.beam as tft_beam
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.runners.portability.fn_api_runner import FnApiRunner

from packmix.planning.workers import WorkerMonitor
from packmix.schemas.errors import InputError
from packmix.storage.builds.transform_fn import SavedTransformFn
from packmix.storage.filesystems.location import Location
from packmix.storage.shards.ipc import deserialize, serialize

from .apply import rejected_input
from .signature import Signature
from .tensors import Input, adapter_config, input_batch

# Names the folder of the attempt whose analysis counts.
_RESULT = "result"
_GCS_EMULATORS = ("CLOUD_STORAGE_EMULATOR_ENDPOINT", "STORAGE_EMULATOR_HOST")


def analyze(
    function: Callable[..., Any],
    signature: Signature,
    folder: Location,
    run: Callable[[Callable[[beam.PCollection, WorkerMonitor], None]], None],
) -> None:
    """Saves the transform_fn in `folder`. `run` runs a pipeline over the train batches."""
    stored = folder / "_analysis"
    with tempfile.TemporaryDirectory(prefix="packmix-tft-") as local:
        workspace: str | None = None

        def add_steps(batches: beam.PCollection, monitor: WorkerMonitor) -> None:
            nonlocal workspace
            inputs = batches | "ToTensors" >> beam.FlatMap(
                _analyzer_inputs, signature.analyzed, monitor
            )
            if isinstance(batches.pipeline.runner, FnApiRunner):
                workspace = local
            elif _tensorflow_reaches(stored):
                workspace = str(stored)
            if workspace:
                _add_analysis(inputs, function, signature, workspace)
            else:
                _add_analysis_on_one_worker(inputs, function, signature, stored, monitor)

        with _explaining_rejections():
            run(add_steps)
        if workspace:
            saved = Location(workspace) / "saved"
        else:
            saved = stored / (stored / _RESULT).read().decode()
        SavedTransformFn.find(saved).copy_to(folder)
    signature.write(folder)
    for entry in stored.list():
        (stored / stored.relative(entry.uri)).delete()
    stored.delete_if_empty()


@contextmanager
def _explaining_rejections() -> Iterator[None]:
    try:
        yield
    except Exception as error:
        if not isinstance(error, InputError) and (rejected := rejected_input(error)):
            raise rejected from error
        raise


def _tensorflow_reaches(folder: Location) -> bool:
    # TensorFlow would ignore an emulator's address, and go to the real service.
    if folder.filesystem is not None or any(map(os.environ.get, _GCS_EMULATORS)):
        return False
    return str(folder).startswith("gs://") and "gs" in tf.io.gfile.get_registered_schemes()


def _analyzer_inputs(
    batch: pa.RecordBatch, inputs: Mapping[str, Input], monitor: WorkerMonitor
) -> list[pa.RecordBatch]:
    with monitor.step():
        return [input_batch(batch, inputs)] if batch.num_rows and inputs else []


def _add_analysis(
    inputs: beam.PCollection, function: Callable[..., Any], signature: Signature, workspace: str
) -> None:
    config = adapter_config(signature.analyzed, among=signature.inputs)
    with tft_beam.Context(temp_dir=f"{workspace}/temp", force_tf_compat_v1=False):
        transform_fn = (inputs, config) | "Analyze" >> tft_beam.AnalyzeDataset(function)
        _ = transform_fn | "Save" >> tft_beam.WriteTransformFn(f"{workspace}/saved")


def _add_analysis_on_one_worker(
    inputs: beam.PCollection,
    function: Callable[..., Any],
    signature: Signature,
    folder: Location,
    monitor: WorkerMonitor,
) -> None:
    # A retried bundle leaves extra files, so only those that reach the list count.
    _ = (
        inputs
        | "StoreBatches" >> beam.Map(monitor.in_step(_store_batch), folder)
        | "ListBatches" >> beam.combiners.ToList()
        | "OnOneWorker" >> beam.Map(monitor.in_step(_analyze_stored), function, signature, folder)
    )


def _analyze_stored(
    names: list[str], function: Callable[..., Any], signature: Signature, folder: Location
) -> None:
    def run(workspace: str) -> None:
        with beam.Pipeline(FnApiRunner(), PipelineOptions([])) as pipeline:
            inputs = pipeline | beam.Create(names) | beam.Map(_load_batch, folder)
            _add_analysis(inputs, function, signature, workspace)

    # Two attempts may differ, so each has a folder of its own, which it names only when it is full.
    attempt = uuid.uuid4().hex
    with tempfile.TemporaryDirectory(prefix="packmix-tft-") as local:
        # Beam keeps the state of a running bundle with its thread.
        with _explaining_rejections(), ThreadPoolExecutor(1) as thread:
            thread.submit(run, local).result()
        SavedTransformFn.find(Location(local) / "saved").copy_to(folder / attempt)
    (folder / _RESULT).write(attempt.encode())


def _store_batch(batch: pa.RecordBatch, folder: Location) -> str:
    name = f"{uuid.uuid4().hex}.arrow"
    (folder / name).write(serialize(batch))
    return name


def _load_batch(name: str, folder: Location) -> pa.RecordBatch:
    return deserialize((folder / name).read())
