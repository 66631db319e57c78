"""The device decoders, for a group that has several codecs."""

import pickle

import jax
import numpy as np
import pytest
import tensorflow as tf
import torch

import packmix
from tests.pipelines.test_new_codecs import changed, frames_pool  # noqa: F401


@pytest.fixture(scope="module")
def frames(tmp_path_factory):
    return frames_pool(tmp_path_factory.mktemp("frames"))[0]


@pytest.mark.parametrize("case", ["vectors", "frames", "windows"])
def test_they_match_the_loader(case, changed, frames):  # noqa: F811
    ds = packmix.open(changed.job["output"]) if case == "vectors" else frames
    cut = {"window": {"x": 5}} if case == "windows" else {}
    packed, loaded = (next(ds.batches("train", 450, decode=f, **cut)) for f in (False, True))
    given = [packed[key] for key in ("x", "x_length", "x_valid") if key in packed]
    assert len(np.unique(given[0][..., ds.codec("x").row_bytes - 1])) > 1
    module = pickle.loads(pickle.dumps(ds.torch_decoder("x")))
    for decode in (
        lambda *arrays: module(*map(torch.tensor, arrays)),
        jax.jit(ds.jax_decoder("x")),
        tf.function(ds.tensorflow_decoder("x"), jit_compile=True),
    ):
        np.testing.assert_allclose(np.asarray(decode(*given)), loaded["x"], atol=1e-3)


def test_tfrecord_shards_that_are_drawn_from_it_parse(changed, tmp_path):  # noqa: F811
    job = {"input": changed.job["output"], "output": tmp_path, "shards": {"format": "tfrecord"}}
    packmix.build(job)
    ds = packmix.open(tmp_path)
    records = tf.data.TFRecordDataset(ds.shard_paths("train")).batch(2000)
    (batch,) = records.map(ds.parse_fn()).as_numpy_iterator()
    np.testing.assert_allclose(batch["x"], changed.values[batch["id"]], atol=0.1)
