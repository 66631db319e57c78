import numpy as np
import pyarrow as pa
import pytest

from packmix.mixing.take import take_rows

ROWS = [[1, 2, 3], [], [4], [5, 6], [], [7, 8, 9, 10]]


@pytest.mark.parametrize(
    "column",
    [
        pa.array(ROWS, pa.list_(pa.int8())),
        pa.array(ROWS, pa.large_list(pa.float64())),
        pa.array(ROWS, pa.list_(pa.field("sample", pa.uint16(), nullable=False))),
        pa.array([*ROWS[:-1], None]),
        pa.array([*ROWS[:-1], [None, 1]]),
        pa.array([[]] * 6, pa.list_(pa.int32())),
        pa.array([[n, -n] for n in range(6)], pa.list_(pa.float32(), 2)),
        pa.ListArray.from_arrays(range(7), pa.array(range(20)).slice(5)),
        pa.array([[("k", n)] for n in range(6)], pa.map_(pa.string(), pa.int8())),
    ],
)
@pytest.mark.parametrize("indices", [[], [0], [3, 0], [4, 4, 1, 2, 0, 4]])
def test_the_result_is_arrows_own(column, indices):
    batch = pa.record_batch({"list": column, "id": range(6)}).slice(1)
    taken = take_rows(batch, np.array(indices, np.int64))
    taken.validate(full=True)
    assert taken.equals(batch.take(np.array(indices, np.int64)))
