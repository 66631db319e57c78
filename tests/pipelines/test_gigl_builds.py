import json

import numpy as np
import pytest

import packmix
from tests.helpers import read_split


@pytest.mark.parametrize("bits", [1, 2, 4, 8])
def test_a_build_packs_and_loads_as_gigl_does(shared, tmp_path, bits):
    golden = shared / "golden/gigl/transform"
    keys = json.loads((golden / "args.json").read_text())["feature_keys"]
    pack = {"columns": keys, "name": "node", "scheme": "global", "bits": bits}
    job = {"input": golden / "input.parquet", "output": tmp_path, "key": "id", "mix": "none"}
    packmix.build(job | {"pack": pack})

    expected, dataset = (
        np.load(golden / "expected.npz"),
        packmix.open(tmp_path, cache_dir=tmp_path / "cache"),
    )
    packed = read_split(tmp_path)["node"].to_pylist()
    assert packed == [row.tobytes() for row in expected[f"b{bits}.packed"]]
    batch = next(dataset.batches(batch_size=len(packed)))
    np.testing.assert_allclose(batch["node"], expected[f"b{bits}.dequantized"], 0, 1.2e-5)
    np.testing.assert_array_equal(
        dataset.table("node").lookup(batch["id"][::-1]), batch["node"][::-1]
    )
