"""`WritePool` after a real model, on each runner that can be had without a cloud."""

import contextlib
import subprocess
import sys
from pathlib import Path

import apache_beam as beam
import numpy as np
import pytest
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.runners.portability.fn_api_runner import FnApiRunner

import packmix
from packmix.transforms import FitCodecs, PackFeatures, ReadBatches, WriteDraft
from tests.full.pipelines.runners.test_flink import run_cluster
from tests.helpers import ROOT, shard_digests, table_job


@pytest.fixture(scope="module")
def prism():
    found = subprocess.check_output([ROOT / "scripts/prism.sh", sys.executable], text=True)
    return f"--prism_location={found.strip()}"


@contextlib.contextmanager
def options_for(runner, folder, request):
    if runner == "local":
        name = f"{FnApiRunner.__module__}.FnApiRunner"
        yield [
            f"--runner={name}",
            "--direct_num_workers=2",
            "--direct_running_mode=multi_threading",
        ]
    elif runner == "prism":
        yield ["--runner=PrismRunner", request.getfixturevalue("prism")]
    else:
        with run_cluster(folder / "flink", {}, "--local-paths") as flink:
            yield [*(f"{name}={value}" for name, value in flink.options.items()), "--parallelism=2"]


@pytest.mark.timeout(900)
@pytest.mark.parametrize("runner", ["local", "prism", "flink"])
def test_a_models_states_are_stored_once_and_it_runs_once(runner, tmp_path, request):
    with options_for(runner, tmp_path, request) as options:
        command = [
            sys.executable,
            "-P",
            Path(__file__).with_name("hidden_states.py"),
            tmp_path,
            *options,
        ]
        done = subprocess.run(command, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-4000:]
    piped, plain = ((tmp_path / f"{n}.log").read_text().splitlines() for n in ("pipeline", "plain"))
    assert sorted(piped) == sorted(plain)
    rows = packmix.open(tmp_path / "pool").to_arrow("train").read_all()
    rows = rows.sort_by([("text", "ascending"), ("_position", "ascending")])
    with np.load(tmp_path / "expected.npz") as expected:
        assert rows["tokens"].to_pylist() == expected["tokens"].tolist()
        error = np.square(np.array(rows["hidden"].to_pylist()) - expected["hidden"]).mean()
        assert 10 * np.log10(expected["hidden"].var(axis=0).mean() / error) > 35


def test_the_other_transforms_give_the_local_bytes_on_prism(tmp_path, prism):
    values = np.random.default_rng(0).normal(size=(900, 8))
    table = {"id": range(900), "corpus": ["a", "b", "b"] * 300, "x": values.tolist()}
    job = table_job(tmp_path, table, pack={"columns": "x", "bits": 4}, mix={"by": "corpus"})
    packmix.build(job)
    plan = packmix.plan(job | {"output": tmp_path / "prism"})
    with packmix.Draft(plan) as draft:
        with beam.Pipeline(options=PipelineOptions(["--runner=PrismRunner", prism])) as pipeline:
            codecs = pipeline | "Train" >> ReadBatches(plan, train_only=True) | FitCodecs(plan)
            _ = pipeline | ReadBatches(plan) | PackFeatures(codecs, plan) | WriteDraft(draft)
        draft.publish()
    assert shard_digests(tmp_path / "prism") == shard_digests(job["output"])
