import datetime as dt
from decimal import Decimal
from uuid import UUID

import pyarrow as pa
import pytest

from packmix.sources.scalars import as_text

ID = UUID("757c8786-8402-4518-b69b-f6b518ef3f05")


@pytest.mark.parametrize(
    ("values", "kinds", "expected"),
    [
        ([12345678901, 0, None], [pa.int64(), pa.float64()], ["12345678901", "0", None]),
        ([-0.0, 0.5, float("inf")], [pa.float32(), pa.float64()], ["0", "0.5", "inf"]),
        (
            [Decimal(100), Decimal("0.5"), Decimal("10.05")],
            [pa.decimal32(5, 2), pa.decimal128(20, 4)],
            ["100", "0.5", "10.05"],
        ),
        (
            [dt.datetime(2020, 1, 10), dt.datetime(2020, 1, 10, 0, 0, 0, 500_000)],
            [pa.timestamp("ms"), pa.timestamp("ns")],
            ["2020-01-10 00:00:00", "2020-01-10 00:00:00.5"],
        ),
        (["1.50", ""], [pa.string(), pa.string_view()], ["1.50", ""]),
        ([bytes(16), ID.bytes, None], [pa.uuid()], [str(UUID(int=0)), str(ID), None]),
    ],
)
def test_a_value_has_one_spelling_in_every_type(values, kinds, expected):
    for kind in kinds:
        column = pa.array(values, kind)
        assert as_text(column).to_pylist() == expected
        assert as_text(column[1:]).to_pylist() == expected[1:]
        assert as_text(column[:0]).to_pylist() == []
