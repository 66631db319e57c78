"""A writer fits on its first rows, and again when later ones do not fit."""

import threading
from concurrent.futures import ThreadPoolExecutor

import apache_beam as beam
import numpy as np
import pyarrow as pa
import pytest

import packmix
from packmix import QualityError, Writer
from packmix.transforms import WritePool
from packmix.transforms.writer import fitting
from tests.helpers import run_cli
from tests.pipelines.test_new_codecs import codec_count, embeddings, kinds

from .test_write_pool import local_pipeline

pytestmark = pytest.mark.usefixtures("small")
ROWS = 500


@pytest.fixture
def job(tmp_path):
    return {"output": tmp_path / "pool", "pack": [{"columns": ["x"], "bits": 4}]}


def rows_of(model, part):
    return {
        "model": model,
        "part": part,
        "row": np.arange(ROWS),
        "x": embeddings(model, part, ROWS),
    }


def write(writer, model, parts):
    for part in parts:
        writer.write(rows_of(model, part))


def worst_decibels(job, parts):
    rows = packmix.open(job["output"]).to_arrow("train").read_all()
    rows = rows.sort_by([(name, "ascending") for name in ("model", "part", "row")])
    expected = np.stack([embeddings(model, part, ROWS) for model, part in sorted(parts)])
    errors = np.square(np.reshape(rows["x"].to_pylist(), expected.shape) - expected)
    # A row or two may lie beyond the range of whichever rank's fit came first.
    return 10 * np.log10(expected.var() / np.quantile(errors.mean(axis=2), 0.99, axis=1).max())


def test_another_corpus_gets_a_codec_which_outlives_an_interruption_and_a_prune(job):
    writer = Writer(job)
    write(writer, 0, range(6))
    write(writer, 1, range(6))
    writer.commit()
    assert run_cli("prune", job["output"]).returncode == 0
    with Writer(job, resume=True) as writer:
        for model in (1, 0):
            write(writer, model, range(6, 9))
    assert codec_count(writer.metadata) == [2]
    assert "new_codec" in kinds(writer.metadata)
    assert worst_decibels(job, [(model, part) for model in (0, 1) for part in range(9)]) > 40
    assert not list(job["output"].rglob("*.fit"))


def test_ranks_that_meet_the_new_corpus_together_add_one_codec(job):
    together = threading.Barrier(3, timeout=60)

    def run(rank):
        with Writer(job, rank=rank, world_size=3) as writer:
            for model in (0, 1):
                write(writer, model, range(3 * rank, 3 * rank + 3))
                writer.commit()
                together.wait()

    with ThreadPoolExecutor(3) as threads:
        list(threads.map(run, range(3)))
    assert codec_count(packmix.open(job["output"]).metadata) == [2]
    assert worst_decibels(job, [(model, part) for model in (0, 1) for part in range(9)]) > 40


def test_small_bundles_of_a_new_name_are_fitted_on_together(job):
    with Writer(job) as writer:
        write(writer, 0, range(3))
    rows = rows_of(1, 0) | {"model": [1] * ROWS, "part": [0] * ROWS}
    table = pa.table(rows | {"x": rows["x"].tolist()})
    with local_pipeline(workers=5) as pipeline:
        _ = pipeline | beam.Create(table.to_batches(100)) | WritePool(job, "piped")
    assert codec_count(packmix.open(job["output"]).metadata) == [2]
    assert worst_decibels(job, [(0, 0), (0, 1), (0, 2), (1, 0)]) > 40


def test_max_drift_still_judges_against_the_first_fit(job):
    writer = Writer(job | {"quality": {"max_drift": 0.3}})
    for model in (0, 1):
        write(writer, model, range(3 + 6 * model))
    with pytest.raises(QualityError, match="over max_drift"):
        writer.close()


def test_under_codecs_from_it_stops_at_once_and_may_go_on_if_that_is_accepted(job):
    with Writer(job) as writer:
        write(writer, 0, range(3))
    job |= {"output": job["output"] / "../other", "codecs_from": job["output"]}
    writer = Writer(job)
    write(writer, 1, range(3))
    with pytest.raises(QualityError, match="unfit_rows"):
        writer.commit()
    with Writer(job | {"accept": ["unfit_rows", "lost_features"]}, resume=True) as writer:
        write(writer, 1, range(3))
    assert (codec_count(writer.metadata), writer.metadata.accepted["unfit_rows"]) == ([1], ("x",))


def test_at_the_limit_it_goes_on_and_says_so(job, monkeypatch):
    monkeypatch.setattr(fitting, "MAX_CODECS", 2)
    with Writer(job | {"accept": ["lost_features"]}) as writer:
        for model in range(3):
            write(writer, model, range(3))
    assert codec_count(writer.metadata) == [2]
    assert "codec_limit" in kinds(writer.metadata)
