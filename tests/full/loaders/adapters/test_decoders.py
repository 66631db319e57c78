"""Every way to decode keeps signs and unit length, at any precision that the process asks for."""

import itertools
import pickle

import jax
import numpy as np
import pyarrow as pa
import pytest
import tensorflow as tf
import torch

import packmix
from packmix.loaders.adapters import jax_decoder, tensorflow_decoder, torch_decoder
from tests.helpers import build_table
from tests.loaders.test_format import read_group  # noqa: F401
from tests.quantize.schemes.test_wide import layered, tensors
from tests.quantize.support import vectors
from tests.quantize.test_constraints import lengths, unit

ROWS, FRAMES = 300, 11
NAMES = ("trellis", "pca", "frames")


@pytest.fixture(scope="module")
def dataset(tmp_path_factory):
    """Rows and frames are positive and of unit length. Each cell ends with a frame of zeros."""
    random = np.random.default_rng(0)
    rows = vectors(unit(np.exp(2 * random.normal(size=(ROWS, 64)))))["x"]
    walks = random.normal(size=(ROWS, 1, 6)) + random.normal(0, 0.1, (ROWS, FRAMES, 6)).cumsum(1)
    frames = unit(np.exp(2 * walks))
    frames[:, -1] = 0
    cells = pa.ListArray.from_arrays(
        np.arange(ROWS + 1) * FRAMES, vectors(frames.reshape(-1, 6))["x"]
    )
    table = {"id": np.arange(ROWS), "trellis": rows, "pca": rows, "frames": cells}
    pack = [{"columns": n, "bits": 3, "scheme": n.replace("frames", "trellis")} for n in NAMES]
    folder = tmp_path_factory.mktemp("constrained")
    return packmix.open(build_table(folder, table, pack=pack, mix="none", key="id"))


def check(name, decoded, tolerance=1e-6):
    decoded = np.asarray(decoded, np.float32)
    assert decoded.min() >= 0
    if name == "frames":
        assert lengths(decoded[:, -1]).max() < 0.3
        decoded = decoded[:, :-1]
    np.testing.assert_allclose(lengths(decoded), 1, tolerance)


@pytest.mark.parametrize("name", NAMES)
def test_loaders_lookups_and_the_documented_reader(dataset, name, read_group, tmp_path):  # noqa: F811
    assert dataset.codec("frames").block_frames == 8
    for decode, tolerance in [("float16", 1e-3), ("bfloat16", 4e-3), (True, 1e-6)]:
        check(name, loaded := next(dataset.batches("train", ROWS, decode=decode))[name], tolerance)
    read = list(read_group(tmp_path / str(dataset.output), "train", name))
    np.testing.assert_allclose(read, loaded, atol=1e-5)
    if name != "frames":
        np.testing.assert_allclose(dataset.table(name).lookup(np.arange(ROWS)), loaded, atol=1e-6)


@pytest.mark.parametrize("cut", [{}, {"window": {"frames": 3}}])
@pytest.mark.parametrize("name", NAMES)
def test_device_decoders_match_the_loader(dataset, name, cut):
    packed, loaded = (
        next(dataset.batches("train", ROWS, decode=flag, **cut))[name] for flag in (False, True)
    )
    any_batch = [tf.TensorSpec([None] * (packed.ndim - 1) + [packed.shape[-1]], tf.uint8)]
    for decode in (
        dataset.codec(name).decode,
        lambda rows: pickle.loads(pickle.dumps(dataset.torch_decoder(name)))(torch.tensor(rows)),
        jax.jit(dataset.jax_decoder(name)),
        tf.function(dataset.tensorflow_decoder(name), any_batch),
    ):
        np.testing.assert_allclose(decode(packed), loaded, atol=1e-5)
        assert np.asarray(decode(packed)).min() >= 0
        assert tuple(decode(packed[:0]).shape) == loaded[:0].shape


def device_decoders(dataset, name):
    return (
        lambda rows: dataset.torch_decoder(name)(torch.tensor(rows)),
        jax.jit(dataset.jax_decoder(name)),
        tf.function(dataset.tensorflow_decoder(name)),
    )


def test_wide_and_far_rows_decode_alike_everywhere(read_group, tmp_path):  # noqa: F811
    random = np.random.default_rng(0)
    shared = random.normal(size=(200, 12)) @ random.normal(size=(12, 1400))
    rows = layered(200, 3, 1400) + np.float32(shared[:, None])
    rows[:, 2] = random.normal(0, 0.001, (200, 1400))
    rows[:4] *= np.float32([1000, 0.001, 0, 30])[:, None, None]
    narrow = np.ascontiguousarray(rows[:, 0, :64])
    np.save(tmp_path / "gradients.npy", random.normal(size=(99, 64)) * np.arange(64))
    felt = {"columns": "felt", "importance": {"gradients": str(tmp_path / "gradients.npy")}}
    table = {"wide": tensors(rows)["x"], "felt": vectors(narrow)["x"]}
    pack = [{"columns": "wide", "bits": 3}, felt | {"bits": 3}]
    dataset = packmix.open(build_table(tmp_path, table, pack=pack, mix="none"))
    coder = dataset.codec("wide").single
    assert min(map(len, (coder.scales, coder.code_bits, coder.detail.stages))) > 0
    batches = [next(dataset.batches("train", 200, decode=flag)) for flag in (False, True)]
    for name, given in (("wide", rows), ("felt", narrow)):
        packed, loaded = (batch[name] for batch in batches)
        sizes = np.abs(given).reshape(200, -1).max(axis=1) + 1e-30
        documented = read_group(tmp_path / str(dataset.output), "train", name)
        found = [decode(packed) for decode in device_decoders(dataset, name)]
        found.append(list(itertools.islice(documented, 9)))
        assert (np.abs(loaded - given).reshape(200, -1).mean(axis=1) < sizes / 10).all()
        for each in map(np.asarray, found):
            errors = np.abs(each - loaded[: len(each)]).reshape(len(each), -1).max(axis=1)
            assert (errors <= 1e-5 * sizes[: len(each)]).all()


def test_frames_that_were_cut_from_their_block_become_nan_on_a_device(dataset):
    packed, loaded = (next(dataset.batches("train", 50, decode=f))["frames"] for f in (False, True))
    for decode in device_decoders(dataset, "frames"):
        for start in range(1, 9):
            found = np.asarray(decode(packed[:, start:]))
            assert np.isnan(found[:, : 8 - start]).all()
            assert not (np.abs(found - loaded[:, start:]) > 1e-5).any()
        assert np.isfinite(found).all()


class CoarseProducts(torch.overrides.TorchFunctionMode):
    """Does to float32 products what TensorFloat-32 does on a GPU."""

    def __torch_function__(self, operation, types, arguments=(), options=None):
        if operation.__name__ in ("einsum", "matmul", "__matmul__"):
            arguments = [
                (each.view(torch.int32) & -(1 << 13)).view(torch.float32)
                if getattr(each, "dtype", None) == torch.float32
                else each
                for each in arguments
            ]
        return operation(*arguments, **options or {})


@pytest.mark.parametrize("name", NAMES)
def test_precision_settings_change_nothing(dataset, name):
    packed = next(dataset.batches("train", ROWS, decode=False))[name]
    decode, square = dataset.torch_decoder(name), torch.rand(8, 8)
    expected, exact = decode(torch.tensor(packed)), square @ square
    torch.set_float32_matmul_precision("medium")
    try:
        with torch.autocast("cpu"):
            assert torch.equal(decode(torch.tensor(packed)), expected)
        with CoarseProducts():
            assert not torch.equal(square @ square, exact)
            assert torch.equal(decode(torch.tensor(packed)), expected)
        assert torch.get_float32_matmul_precision() == "medium"
    finally:
        torch.set_float32_matmul_precision("highest")

    # A CPU ignores these two frameworks' settings, so look at what a GPU would be asked to do.
    with jax.default_matmul_precision("bfloat16"):
        text = jax.jit(dataset.jax_decoder(name)).lower(packed).as_text()
    assert 0 < text.count("dot_general") == text.count("precision = [HIGHEST, HIGHEST]")
    graph = tf.function(dataset.tensorflow_decoder(name)).get_concrete_function(packed).graph
    products = [op for op in graph.get_operations() if "MatMul" in op.type or op.type == "Einsum"]
    assert {op.outputs[0].dtype for op in products} == {tf.float64}


@pytest.mark.parametrize("leading", [(), (0,), (5,), (2, 3)])
def test_the_operations_of_a_product_transform(leading):
    random = np.random.default_rng(0)
    rows = random.standard_normal((*leading, 24), np.float32)
    blocks, across = (random.standard_normal(shape, np.float32) for shape in [(6, 4, 4), (3, 3)])

    def transform(ops, rows, blocks, across):
        inner = ops.einsum("...ai,aij->...aj", ops.reshape(rows, 1, (6, 4)), blocks)
        outer = ops.einsum("...aib,ij->...ajb", ops.reshape(inner, 2, (2, 3, 4)), across)
        return ops.reshape(outer, 3, (24,))

    by_block = np.zeros((24, 24))
    for at, block in enumerate(blocks):
        by_block[4 * at : 4 * at + 4, 4 * at : 4 * at + 4] = block
    expected = rows @ by_block @ np.kron(np.eye(2), np.kron(across, np.eye(4)))
    signature = [tf.TensorSpec([None] * len(leading) + [24])]

    def in_tensorflow(rows):
        return transform(tensorflow_decoder._Ops(), rows, blocks, across)

    for found in (
        transform(torch_decoder._Ops(), *map(torch.tensor, (rows, blocks, across))),
        transform(jax_decoder._Ops(), rows, blocks, across),
        *(tf.function(in_tensorflow, signature, jit_compile=xla)(rows) for xla in (False, True)),
    ):
        assert np.asarray(found).dtype == np.float32
        np.testing.assert_allclose(found, expected, atol=1e-4)
