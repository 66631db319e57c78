"""`WritePool` after a real model, on each runner that can be had without a cloud."""

import contextlib
import subprocess
import sys
from pathlib import Path

import apache_beam as beam
import numpy as np
import pytest
import torch
from apache_beam.ml.inference.base import KeyedModelHandler, ModelHandler, RunInference
from apache_beam.options.pipeline_options import PipelineOptions
from apache_beam.runners.portability.fn_api_runner import FnApiRunner
from transformers import AutoModel, AutoTokenizer

import packmix
from packmix.transforms import FitCodecs, PackFeatures, ReadBatches, WriteDraft, WritePool
from tests.full.pipelines.runners.test_flink import run_cluster
from tests.helpers import ROOT, shard_digests, table_job

MODEL = "distilbert/distilgpt2"
TEXTS = [f"Line {at} says {'again and ' * (at % 9)}that {at * at} is a square." for at in range(48)]


class HiddenStates(ModelHandler):
    """Notes each text that it is given in a file, which every runner's workers can reach here."""

    def __init__(self, log):
        super().__init__()
        self._log, self._tokenizer = log, AutoTokenizer.from_pretrained(MODEL)

    def load_model(self):
        return AutoModel.from_pretrained(MODEL, n_layer=2)

    def run_inference(self, batch, model, inference_args=None):
        for text in batch:
            with open(self._log, "a") as log:
                log.write(f"{text}\n")
            tokens = self._tokenizer(text, return_tensors="pt").input_ids
            with torch.no_grad():
                hidden = model(tokens).last_hidden_state[0].bfloat16()
            yield {"hidden": hidden, "tokens": tokens[0]}


@pytest.fixture(scope="module")
def prism():
    found = subprocess.check_output([ROOT / "scripts/prism.sh", sys.executable], text=True)
    return f"--prism_location={found.strip()}"


@pytest.fixture(scope="module")
def expected(tmp_path_factory):
    handler = HiddenStates(tmp_path_factory.mktemp("model") / "log")
    return list(handler.run_inference(TEXTS, handler.load_model()))


@contextlib.contextmanager
def pipeline_on(runner, folder, request):
    with contextlib.ExitStack() as stack:
        if runner == "local":
            options = ["--direct_num_workers=2", "--direct_running_mode=multi_threading"]
            pipeline = beam.Pipeline(FnApiRunner(), PipelineOptions(options))
        elif runner == "prism":
            options = ["--runner=PrismRunner", request.getfixturevalue("prism")]
            pipeline = beam.Pipeline(options=PipelineOptions(options))
        else:
            flink = stack.enter_context(run_cluster(folder / "flink", {}, "--local-paths"))
            options = [f"{name}={value}" for name, value in flink.options.items()]
            pipeline = beam.Pipeline(options=PipelineOptions([*options, "--parallelism=2"]))
        with pipeline:
            yield pipeline


# Flink ends each worker by closing its connection.
@pytest.mark.filterwarnings("ignore::pytest.PytestUnhandledThreadExceptionWarning")
@pytest.mark.timeout(900)
@pytest.mark.parametrize("runner", ["local", "prism", "flink"])
def test_a_models_states_are_stored_once_and_it_runs_once(runner, expected, tmp_path, request):
    job = {
        "output": tmp_path / "pool",
        "explode": ["hidden", "tokens"],
        "pack": [{"columns": ["hidden"], "bits": 8, "scheme": "uniform"}],
    }
    with pipeline_on(runner, tmp_path, request) as pipeline:
        _ = (
            pipeline
            | beam.Create(list(enumerate(TEXTS)))
            | RunInference(KeyedModelHandler(HiddenStates(tmp_path / "log")))
            | beam.MapTuple(lambda text, result: {"text": text, **result})
            | WritePool(job)
        )
    assert sorted(Path(tmp_path / "log").read_text().splitlines()) == sorted(TEXTS)
    rows = packmix.open(job["output"]).to_arrow("train").read_all()
    rows = rows.sort_by([("text", "ascending"), ("_position", "ascending")])
    assert rows["tokens"].to_pylist() == torch.cat([each["tokens"] for each in expected]).tolist()
    hidden = torch.cat([each["hidden"] for each in expected]).float().numpy()
    error = np.square(np.array(rows["hidden"].to_pylist()) - hidden).mean()
    assert 10 * np.log10(hidden.var(axis=0).mean() / error) > 35


def test_the_other_transforms_give_the_local_bytes_on_prism(tmp_path, request):
    values = np.random.default_rng(0).normal(size=(900, 8))
    table = {"id": range(900), "corpus": ["a", "b", "b"] * 300, "x": values.tolist()}
    job = table_job(tmp_path, table, pack={"columns": "x", "bits": 4}, mix={"by": "corpus"})
    packmix.build(job)
    plan = packmix.plan(job | {"output": tmp_path / "prism"})
    with packmix.Draft(plan) as draft:
        with pipeline_on("prism", tmp_path, request) as pipeline:
            codecs = pipeline | "Train" >> ReadBatches(plan, train_only=True) | FitCodecs(plan)
            _ = pipeline | ReadBatches(plan) | PackFeatures(codecs, plan) | WriteDraft(draft)
        draft.publish()
    assert shard_digests(tmp_path / "prism") == shard_digests(job["output"])
