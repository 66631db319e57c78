"""`packmix tune`, `bits: auto`, and what a failed gate advises, against real builds."""

import json
import re

import apache_beam as beam
import numpy as np
import pytest
from apache_beam.testing.util import assert_that, equal_to

import packmix
from packmix.transforms import FitCodecs
from tests.helpers import run_cli, shard_digests, table_job, write_job, write_table
from tests.quantize.support import decibels, vectors

RANDOM = np.random.default_rng(0)
ROWS = np.float32(RANDOM.standard_normal((1500, 8)))
SPLITS = np.where(np.arange(1500) < 1200, "train", "test")


def job_of(tmp_path, rows=ROWS, **pack):
    table = {"x": list(rows), "split": SPLITS}
    return table_job(tmp_path, table, pack=[{"columns": "x", **pack}], mix="none")


def report_of(job, *options):
    page = job["output"].with_name("report.html")
    assert run_cli("report", job["output"], "--to", page, *options).returncode == 0
    return page.read_text()


def measured(job):
    dataset = packmix.open(job["output"])
    return decibels(ROWS[1200:], next(dataset.batches("test", 300))["x"])


def test_tune_predicts_a_build_writes_nothing_and_feeds_the_report(tmp_path):
    job = job_of(tmp_path, scheme="uniform", bits=3, quality={"min_db": 12})
    file = write_job(tmp_path / "job.json", job)
    printed = run_cli("tune", file, "--json").stdout
    assert not job["output"].exists()
    points = json.loads(printed)["features"]["x"]["points"]
    assert [(p["bits"], p["row_bytes"], p["passes"]) for p in points] == [
        (bits, bits, bits >= 3) for bits in range(1, 9)
    ]
    packmix.build(job)
    assert points[2]["db"] == pytest.approx(measured(job), abs=0.7)
    assert points[2]["worst_feature"]["db"] < points[2]["db"]
    assert points[3]["output_bytes"] - points[2]["output_bytes"] == pytest.approx(1500, rel=0.15)

    (curve := tmp_path / "curve.json").write_text(printed, encoding="utf-16")
    assert "signal in dB" not in report_of(job)
    assert "signal in dB" in report_of(job, "--curve", curve)
    for text, message in ((printed.replace('"x"', '"y"'), "no curve of"), ("bits", "no curves")):
        curve.write_text(text)
        refused = run_cli("report", job["output"], "--curve", curve)
        assert (refused.returncode, message in refused.stderr) == (2, True)


def test_a_failed_gate_names_the_bits_that_bits_auto_then_takes(tmp_path):
    job = job_of(tmp_path, scheme="uniform", bits=2) | {"quality": {"min_db": 21}}
    with pytest.raises(packmix.QualityError, match="`bits: 5` would pass, at 5 bytes a row"):
        packmix.build(job)
    assert packmix.plan(job, ["pack.0.bits=auto"]).to_dict()["features"]["x"]["bits"] == "auto"
    metadata = packmix.build(job, ["pack.0.bits=auto"]).metadata
    assert metadata.features["x"].bits == 5
    assert 21 < measured(job) < 21 + 6
    assert {(p.bits, p.passes) for p in metadata.features["x"].curve} >= {(4, False), (5, True)}
    assert "signal in dB" in report_of(job)


def test_bits_auto_needs_a_limit(tmp_path):
    with pytest.raises(packmix.JobError, match="`bits: auto` needs a limit to meet"):
        packmix.plan(job_of(tmp_path, bits="auto", quality={"max_missing": 0}))


def test_a_lost_feature_heads_the_report(tmp_path):
    job = job_of(tmp_path, ROWS * np.float32([99] * 7 + [0.01]), scheme="pca", bits=4)
    assert [notice.names for notice in packmix.build(job).metadata.notices] == [("x[7]",)]
    page = report_of(job)
    assert re.search(r'</header>\s*<ul class="notices losses">\s*<li>[^<]*x\[7\]', page)


def test_bits_auto_suits_a_split_that_is_harder_than_train(tmp_path):
    rows = ROWS * np.where(SPLITS == "train", 1, 0.25).astype(np.float32)[:, None]
    job = job_of(tmp_path, rows, scheme="uniform", bits="auto", quality={"min_db": 11})
    metadata = packmix.build(job).metadata
    assert metadata.features["x"].bits == 5
    assert 11 < metadata.quality["x"]["test"]["db"] < 17


def test_shards_are_cut_for_the_bits_that_were_found(tmp_path):
    rows = np.tile(ROWS, 16)
    job = job_of(tmp_path, rows, scheme="uniform", bits="auto", quality={"min_db": 3})
    job["shards"] = {"bytes": "40kB"}
    fixed = packmix.plan(job, ["pack.0.bits=1"]).splits[0].shards
    assert len(packmix.build(job).metadata.splits["train"].shards) == fixed
    assert fixed < packmix.plan(job).splits[0].shards


def test_limits_that_no_bits_meet_are_called_so(tmp_path):
    job = job_of(tmp_path, bits="auto", quality={"min_db": 90})
    with pytest.raises(packmix.QualityError, match="not even 8 bits"):
        packmix.build(job)


def test_a_pool_keeps_its_bits_until_the_limits_change(tmp_path):
    job = job_of(tmp_path, scheme="best", bits="auto") | {"mix": {"at": "load"}}
    first = packmix.build(job, ["quality.min_db=12"]).metadata
    write_table(job["input"] / "more.parquet", {"x": list(ROWS[::-1]), "split": SPLITS})
    second = packmix.build(job, ["quality.min_db=12"]).metadata
    assert second.features["x"].reused_from == first.build_id
    assert second.features["x"].curve == first.features["x"].curve
    third = packmix.build(job, ["quality.min_db=22"]).metadata.features["x"]
    assert (third.reused_from, third.bits > first.features["x"].bits + 1) == (None, True)
    with pytest.raises(packmix.QualityError, match=r"`bits: \d` would pass"):
        packmix.build(job, ["quality.min_db=22", "pack.0.bits=2"])


def test_reused_codecs_keep_their_bits_and_their_warnings(tmp_path):
    importance = {"weights": {"x[3]": 0}}
    job = job_of(tmp_path, bits=2.5, importance=importance)
    packmix.build(job)
    again = job | {"codecs_from": job["output"], "output": tmp_path / "again"}
    metadata = packmix.build(again, ["pack.0.bits=auto", "pack.0.scheme=best"]).metadata
    assert metadata.features["x"].bits == 2.5
    assert [(n.kind, n.names) for n in metadata.notices] == [("no_bits", ("x[3]",))]
    with pytest.raises(packmix.QualityError, match=r"about \d bits would pass with new codecs"):
        packmix.build(again, ["quality.max_rank_error=0.03"])
    with pytest.raises(packmix.JobError, match="another `importance`"):
        packmix.build(again | {"pack": job["pack"][0] | {"min_bits": 1}})


def test_the_public_transform_finds_bits_without_a_plan():
    pack = [{"columns": "x", "bits": "auto", "scheme": "uniform", "quality": {"min_db": 16}}]
    with beam.Pipeline("FnApiRunner") as pipeline:
        codecs = pipeline | beam.Create([vectors(ROWS)]) | FitCodecs(pack)
        assert_that(codecs | beam.Map(lambda fitted: fitted["x"].codec.bits), equal_to([4]))


def test_a_draw_beyond_its_limits_points_to_the_pool(tmp_path):
    pool = job_of(tmp_path, scheme="uniform", bits=2) | {"mix": {"at": "load"}}
    packmix.build(pool)
    draw = {"input": pool["output"], "output": tmp_path / "draw", "quality": {"min_db": 20}}
    with pytest.raises(packmix.QualityError, match="change the job that built that; at 6 dB"):
        packmix.build(draw)


def test_the_head_start_and_beam_rescue_a_small_source_alike(tmp_path):
    is_small = np.arange(1500) % 25 == 0
    rows = ROWS * np.where(is_small, 1e-3, 1).astype(np.float32)[:, None]
    table = {"x": list(rows), "split": SPLITS, "small": is_small}
    pack = {"columns": "x", "scheme": "best", "bits": 4}
    job = table_job(tmp_path, table, pack=pack, mix={"by": "small"})
    early, digests = packmix.build(job).metadata.features["x"], shard_digests(job["output"])
    late = packmix.build(job, beam_args=["--direct_num_workers=3"], force=True).metadata
    assert "1 source" in early.choice
    assert late.features["x"].fingerprint == early.fingerprint
    assert shard_digests(job["output"]) == digests
