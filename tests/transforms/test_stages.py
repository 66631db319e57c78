"""The public transforms, in pipelines that a user might write."""

import apache_beam as beam
import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
import pytest
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from apache_beam.testing.util import assert_that, equal_to

import packmix
from packmix.transforms import (
    FitCodecs,
    LoadCodecs,
    MixRows,
    PackFeatures,
    ReadBatches,
    WriteShards,
)
from tests.helpers import read_split, shard_digests, table_job


@pytest.fixture(scope="module")
def job(tmp_path_factory):
    rng = np.random.default_rng(0)
    table = {"id": range(600), "x": rng.normal(size=600), "corpus": ["a"] * 590 + ["b"] * 10}
    job = table_job(
        tmp_path_factory.mktemp("stages"),
        table,
        pack={"columns": "x", "bits": 4},
        mix={"by": "corpus", "beta": 0},
        shards={"rows": 250},
    )
    packmix.build(job)
    return job


def build_with(job, after_reading=None, after_packing=None):
    plan = packmix.plan(job)
    with packmix.Draft(plan) as draft:
        with beam.Pipeline(FnApiRunner()) as pipeline:
            codecs = pipeline | "Train" >> ReadBatches(plan, train_only=True) | FitCodecs(plan)
            batches = pipeline | ReadBatches(plan) | beam.FlatMap(after_reading or (lambda b: [b]))
            packed, quality = batches | PackFeatures(codecs, plan)
            packed |= "After" >> beam.FlatMap(after_packing or (lambda b: [b]))
            _ = packed | MixRows(plan) | WriteShards(plan, draft.folder, codecs, quality)
        draft.publish()


def test_rebatched_and_duplicated_rows_give_the_bytes_of_a_plain_build(job, tmp_path):
    def backwards_in_sevens(batch):
        return [batch.slice(0, 0), *(batch.slice(at, 7) for at in range(0, 600, 7)[::-1])]

    build_with(job | {"output": tmp_path}, backwards_in_sevens, lambda b: [b, b.slice(2)])
    assert shard_digests(tmp_path) == shard_digests(job["output"])


def test_a_step_of_your_own_can_add_a_column(job, tmp_path):
    def add_double(batch):
        return [batch.append_column("double", pc.multiply(batch["id"], 2))]

    build_with(job | {"output": tmp_path}, add_double)
    batch = next(packmix.open(tmp_path).batches("train", 600))
    assert batch["id"].tolist() == read_split(job["output"])["id"].to_pylist()
    assert (batch["double"] == 2 * batch["id"]).all()


def test_a_step_that_loses_rows_publishes_nothing(job, tmp_path):
    with pytest.raises(packmix.PackmixError, match="must keep every row"):
        build_with(job | {"output": tmp_path / "out"}, lambda batch: [batch.slice(0, 599)])
    assert not (tmp_path / "out").exists()


def test_fit_and_pack_work_on_any_batches_and_twice_in_a_pipeline():
    batches = [
        pa.record_batch({"v": [[-1.0, 2.0]], "n": [1]}),
        pa.record_batch({"v": [[3.0, -4.0]], "n": [2]}),
    ]
    with beam.Pipeline(FnApiRunner()) as pipeline:
        source = pipeline | beam.Create(batches)
        for column, expected in [
            ("v", [{"n": 1, "v": b"\x40"}, {"n": 2, "v": b"\x80"}]),
            ("n", [{"v": [-1, 2], "n": b"\x80"}, {"v": [3, -4], "n": b"\x80"}]),
        ]:
            fit = FitCodecs([{"columns": [column], "bits": 1, "scheme": "global"}])
            packed, _ = source | f"Pack {column}" >> PackFeatures(source | f"Fit {column}" >> fit)
            rows = packed | f"Rows {column}" >> beam.FlatMap(pa.RecordBatch.to_pylist)
            assert_that(rows, equal_to(expected), label=f"Check {column}")


def test_loaded_codecs_pack_as_their_build_does(job):
    expected = bytes(packmix.open(job["output"]).codec("x").encode([0.25]))
    with beam.Pipeline(FnApiRunner()) as pipeline:
        batches = pipeline | beam.Create([pa.record_batch({"x": [0.25]})])
        packed, _ = batches | PackFeatures(pipeline | LoadCodecs(job["output"]))
        assert_that(packed | beam.FlatMap(pa.RecordBatch.to_pylist), equal_to([{"x": expected}]))


def test_bad_settings_fail_while_the_graph_is_built(job):
    with pytest.raises(packmix.JobError, match="bits"):
        FitCodecs([{"columns": ["x"], "bits": 9}])
    with pytest.raises(packmix.JobError, match="did you mean 'id'"):
        ReadBatches(packmix.plan(job), columns=["ids"])
