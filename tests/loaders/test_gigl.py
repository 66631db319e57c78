import json

import numpy as np
import pyarrow as pa
import pytest

from packmix.loaders.gigl import FeatureDecoder

# Two bits over [0, 3] decode to the codes themselves.
METADATA = {
    "packed_feature_key": "node_packed_features",
    "quantized_feature_indices": [3, 0, 4],
    "bits": 2,
    "clip_min": 0.0,
    "clip_max": 3.0,
}
CELLS = [bytes([0b01_10_11_00]), bytes([0b11_00_01_00])]


@pytest.mark.parametrize(
    "packed",
    [
        CELLS,
        np.array(CELLS, object),
        np.frombuffer(b"".join(CELLS), np.uint8).reshape(2, 1),
        pa.array(CELLS),
        pa.array([[b"?"], *([cell] for cell in CELLS)]).slice(1),
        pa.chunked_array([[[cell]] for cell in CELLS]),
        [[cell] for cell in CELLS],
        np.array(CELLS, object)[:, None],
    ],
    ids=["list", "objects", "uint8", "binary", "lists", "chunked", "nested", "column"],
)
def test_values_return_to_their_logical_positions(packed):
    restored = FeatureDecoder(METADATA).restore(packed, [[-1, -2, -3], [-4, -5, -6]])
    assert restored.dtype == np.float32
    assert restored.tolist() == [[2, -1, -2, 1, 3, -3], [0, -4, -5, 3, 1, -6]]


def test_one_bit_metadata_is_read_from_a_file_and_needs_no_raw_features(tmp_path):
    one_bit = {"quantized_feature_indices": [1, 0], "bits": 1, "neg_mean": -2, "pos_mean": 5}
    (tmp_path / "m.json").write_text(json.dumps({"packed_feature_key": "p", **one_bit}))
    decoder = FeatureDecoder(tmp_path / "m.json")
    assert decoder.packed_feature_key == "p"
    assert decoder.restore([b"\x80"]).tolist() == [[-2, 5]]
    assert decoder.restore([]).shape == (0, 2)


@pytest.mark.parametrize(
    "change",
    [
        {"bits": 3},
        {"bits": 1},
        {"bits": 2.0},
        {"clip_max": -1},
        {"clip_min": None},
        {"quantized_feature_indices": []},
        {"quantized_feature_indices": [0, 0, 1]},
        {"quantized_feature_indices": [0, -1, 1]},
    ],
    ids=str,
)
def test_bad_metadata_is_refused(change):
    with pytest.raises(ValueError, match="not GiGL's quantization metadata"):
        FeatureDecoder(METADATA | change)


@pytest.mark.parametrize(
    ("packed", "raw", "message"),
    [
        (CELLS, [[0], [0]], "belongs at position 4"),
        (CELLS, [[0, 0]], r"raw has shape \(1, 2\)"),
        ([b"ab", b"cd"], np.zeros((2, 2)), "have 1 bytes"),
        ([CELLS, []], np.zeros((2, 2)), "list of one"),
        (pa.array([CELLS, []]), np.zeros((2, 2)), "list of one"),
    ],
)
def test_arrays_that_do_not_fit_are_refused(packed, raw, message):
    with pytest.raises(ValueError, match=message):
        FeatureDecoder(METADATA).restore(packed, raw)
