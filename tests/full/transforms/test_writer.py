"""`packmix.Writer` with real frameworks, launchers and stores."""

import subprocess
import sys

import jax.numpy as jnp
import numpy as np
import pytest
import tensorflow as tf
import torch

import packmix
from packmix.storage.builds.prune import prune
from packmix.storage.filesystems.location import Location
from tests.full.servers import HOST, free_port, proxied_server
from tests.helpers import ROOT
from tests.transforms.writer.conftest import job, small  # noqa: F401
from tests.transforms.writer.support import assert_holds, batch_of, write_all, write_texts


def strided_tensor(values, dtype):
    tensor = torch.tensor(values).to(getattr(torch, dtype)).requires_grad_(dtype != "int64")
    return tensor.transpose(0, 1).contiguous().transpose(0, 1)


CONVERTERS = {
    "torch": strided_tensor,
    "torch rows": lambda values, dtype: list(strided_tensor(values, dtype)),
    "jax": lambda values, dtype: jnp.asarray(values).astype(dtype.replace("int64", "int32")),
    "tensorflow": lambda values, dtype: tf.cast(values, dtype),
}


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float32"])
@pytest.mark.parametrize("framework", CONVERTERS)
def test_each_frameworks_arrays_and_masks_are_taken(job, framework, dtype):  # noqa: F811
    convert = CONVERTERS[framework]
    with packmix.Writer(job) as writer:
        for start in range(0, 60, 20):
            rows, mask = batch_of(range(start, start + 20))
            rows["hidden"] = convert(rows["hidden"], dtype)
            rows["tokens"] = convert(rows["tokens"], "int64")
            writer.write(rows, convert(mask.astype(np.int64), "int64"))
    assert_holds(job["output"], range(60))


def test_a_carried_bfloat16_column_loads_with_the_same_bits_in_each_framework(tmp_path):
    every = torch.arange(-(2**15), 2**15).to(torch.int16).view(torch.bfloat16).reshape(-1, 2, 8)
    every = torch.where(every.isnan(), 0, every)
    rows = {"id": torch.arange(len(every)), "x": every, "one": every[:, 0, 0]}
    rows["some"] = [row[0, : 1 + at % 8] for at, row in enumerate(every)]
    with packmix.Writer({"output": tmp_path / "pool"}) as writer:
        writer.write(rows)
        with pytest.raises(packmix.InputError, match="made it bfloat16"):
            writer.write(rows | {"x": every.float() + 1e-3})
    packmix.build({"input": tmp_path / "pool", "output": tmp_path / "shards"})
    bits = every.view(torch.int16).numpy()
    for name in ("pool", "shards"):
        ds = packmix.open(tmp_path / name)
        for batch in (
            next(ds.batches("train", len(every))),
            next(iter(ds.to_torch("train", len(every)))),
            next(iter(ds.to_jax("train", len(every), pad_to={"some": 8}))),
            next(iter(ds.to_tensorflow("train", len(every)))),
        ):
            assert all("bfloat16" in str(batch[key].dtype) for key in ("x", "one", "some"))
            found = {
                key: np.asarray(each.view(torch.int16) if torch.is_tensor(each) else each)
                for key, each in batch.items()
                if key in ("x", "one", "some")
            }
            ids = np.asarray(batch["id"])
            np.testing.assert_array_equal(found["x"].view(np.int16), bits[ids])
            np.testing.assert_array_equal(found["one"].view(np.int16), bits[ids, 0, 0])
            some = np.where(np.arange(8) <= ids[:, None] % 8, bits[ids, 0], 0)
            np.testing.assert_array_equal(found["some"].view(np.int16), some)


RANK = """
import sys
import packmix
from tests.transforms.writer.support import job_for, write_texts

framework, folder, address, rank = sys.argv[1:]
if framework == "torch":
    import torch.distributed as dist
    dist.init_process_group("gloo", f"tcp://{address}", rank=int(rank), world_size=2)
else:
    import jax
    jax.distributed.initialize(address, 2, int(rank), coordinator_bind_address=address)
with packmix.Writer(job_for(folder)) as writer:
    write_texts(writer, [range(300), range(300, 320)][writer.rank])
"""


@pytest.mark.parametrize("framework", ["torch", "jax"])
def test_the_frameworks_process_group_gives_the_rank(tmp_path, framework):
    command = [sys.executable, "-c", RANK, framework, tmp_path, f"{HOST}:{free_port()}"]
    ranks = [subprocess.Popen([*command, str(rank)], cwd=ROOT) for rank in range(2)]
    assert [each.wait() for each in ranks] == [0, 0]
    assert_holds(tmp_path / "pool", range(320))


@pytest.mark.usefixtures("small")
@pytest.mark.parametrize("scheme", ["s3", "gs"])
def test_ranks_resume_and_publish_on_an_object_store(job, scheme, monkeypatch):  # noqa: F811
    with proxied_server(scheme) as store:
        for name, value in store.environment.items():
            monkeypatch.setenv(name, value)
        job |= {"output": f"{store.new_bucket()}/pool", "key": "tokens"}
        write_all(job, range(10), rank=0, world_size=2)
        abandoned = packmix.Writer(job, rank=1, world_size=2)
        write_texts(abandoned, range(10, 300))
        abandoned.commit()
        prune(Location(job["output"]), keep=0)
        with packmix.Writer(job, rank=1, world_size=2, resume=True) as writer:
            write_texts(writer, range(10, 400)[writer.rows_written :])
        write_all(job, range(400, 420), "more")
        prune(Location(job["output"]), keep=0)
        assert_holds(job["output"], range(420))
