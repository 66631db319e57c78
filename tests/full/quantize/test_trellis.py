"""`trellis` through every kind of build."""

import shutil

import numpy as np
import pytest

import packmix
from tests.helpers import read_split, table_job, write_table
from tests.loaders.blocked import JOB, ROWS, blocked_table, check_rows, served
from tests.loaders.version2 import generate as version2

NAMES = ("vector", "frames", "narrow")


@pytest.fixture(scope="module")
def pool(tmp_path_factory):
    """Its second day is packed later, with the first's codecs."""
    folder, table = tmp_path_factory.mktemp("pool"), blocked_table()
    job = {"input": folder / "input", "output": folder / "output", **JOB}
    for day, rows in enumerate([table[60:], table[:60]]):
        write_table(folder / "input" / f"day={day}" / "part.parquet", rows)
        metadata = packmix.build(job, ["mix.at=load"]).metadata
    assert (metadata.pool.segments, metadata.pool.packed_segments) == (2, 1)
    assert [metadata.features[name].block_frames for name in NAMES] == [1, 8, 8]
    return packmix.open(job["output"])


@pytest.fixture(scope="module")
def expected(pool):
    return {name: served(pool, name) for name in NAMES}


def check_batches(batches, expected):
    seen = set()
    for batch in batches:
        seen.update(np.asarray(batch["id"]).tolist())
        for name in NAMES:
            check_rows(batch, name, expected[name])
    assert len(seen) > ROWS // 2


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 37, "mix": {"beta": 0}, "epochs": 2},
        {"bucket_by": "frames", "max_tokens": 200},
    ],
)
def test_a_pool_gives_the_served_rows(pool, expected, options):
    check_batches(pool.batches("train", **options), expected)


def test_a_pools_windows_are_stretches_of_the_served_rows(pool, expected):
    batch = next(pool.batches("train", window={"frames": 3}, transpose=["frames"]))
    for row, length, found in zip(
        batch["id"], batch["frames_length"], batch["frames"], strict=True
    ):
        if length == 3:
            windows = np.lib.stride_tricks.sliding_window_view(expected["frames"][row], 3, axis=0)
            assert np.abs(windows - found).max(axis=(1, 2)).min() < 1e-4


def test_a_draw_gives_the_served_rows(pool, expected, tmp_path):
    packmix.build({"input": str(pool.output), "output": tmp_path, "mix": {"beta": 0.7}})
    drawn = packmix.open(tmp_path)
    check_batches(drawn.batches("train", 64), expected)


@pytest.mark.parametrize("ragged", [False, True])
def test_tfrecord_shards_give_the_served_rows(pool, expected, tmp_path, ragged):
    import tensorflow as tf

    packmix.build({"input": str(pool.output), "output": tmp_path, "shards": {"format": "tfrecord"}})
    drawn = packmix.open(tmp_path)
    records, parse = (
        tf.data.TFRecordDataset(drawn.shard_paths("train")),
        drawn.parse_fn(ragged=ragged),
    )
    check_batches(records.batch(200).map(parse).map(padded).as_numpy_iterator(), expected)


def padded(batch):
    return {
        key: each.to_tensor() if hasattr(each, "to_tensor") else each for key, each in batch.items()
    }


def test_reused_codecs_give_the_same_bytes_and_the_plan_foresees_their_size(pool, tmp_path):
    table = blocked_table().take(np.arange(8 * ROWS) % ROWS)
    job = table_job(tmp_path, table, pack=JOB["pack"], mix="none", codecs_from=str(pool.output))
    estimate = packmix.plan(job).splits[0].estimated_bytes
    metadata = packmix.build(job).metadata
    assert estimate == pytest.approx(sum(s.bytes for s in metadata.splits["train"].shards), rel=0.2)
    for name in NAMES:
        assert metadata.features[name].fingerprint == pool.metadata.features[name].fingerprint
        codec, cells = pool.codec(name), table[name][:60].to_pylist()
        stored = read_split(job["output"])[name][:60].to_pylist()
        assert stored == [None if cell is None else codec.encode(cell).tobytes() for cell in cells]


def test_shards_are_still_drawn_from_the_pool_that_pins_version_2(tmp_path):
    pool = shutil.copytree(version2.HERE / "pool", tmp_path / "pool")
    packmix.build({"input": pool, "output": tmp_path / "drawn"})
    batch, frozen = next(packmix.open(tmp_path / "drawn").batches()), packmix.open(pool)
    assert len(batch["id"]) == 30
    for name in frozen.metadata.features:
        check_rows(batch, name, served(frozen, name))
