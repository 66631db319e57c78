import datetime as dt
from decimal import Decimal

import pyarrow as pa
import pytest

from packmix import JobError
from packmix.planning.filters import passes
from packmix.schemas.job import Condition

NOON = dt.datetime(2024, 1, 5, 12, tzinfo=dt.UTC)


@pytest.mark.parametrize(
    ("values", "operator", "operand", "expected"),
    [
        (["7", "007", None], "==", "007", [0, 1, 0]),
        (["a", "b", None], "!=", "a", [0, 1, 1]),
        (["a", "b", None], "in", ["a", None], [1, 0, 1]),
        (["a", "b", None], "not in", [], [1, 1, 1]),
        (["a", None], "!=", None, [1, 0]),
        (["9", "10", "x", None], "<", "10", [1, 0, 0, 0]),
        (["2024-01-09", "2024-01-10"], ">=", "2024-01-10", [0, 1]),
        ([2**62, 2**62 + 1], "==", str(2**62 + 1), [0, 1]),
        (pa.array([2, 3], pa.int8()), "<", "2.5", [1, 0]),
        (pa.array([2, 3], pa.int8()), "<", "300", [1, 1]),
        (pa.array([0.1, 0.2, float("nan")], pa.float32()), "<=", "0.1", [1, 0, 0]),
        ([0.0, -0.0, 1.0], "==", "0", [1, 1, 0]),
        ([True, False], "==", "true", [1, 0]),
        ([Decimal("1.50"), Decimal("2.00")], "==", "1.5", [1, 0]),
        ([dt.date(2024, 1, 5), dt.date(2024, 1, 6)], ">", "2024-01-05", [0, 1]),
        ([NOON, NOON + dt.timedelta(days=1)], "<", "2024-01-06", [1, 0]),
        ([None, None], "==", "a", [0, 0]),
    ],
)
def test_conditions(values, operator, operand, expected):
    condition = Condition.model_validate(["x", operator, operand])
    assert passes(condition, pa.array(values)).tolist() == expected


def test_a_value_of_the_wrong_type_is_refused_and_never_run():
    with pytest.raises(JobError, match=r"'x'.*int64"):
        passes(Condition.model_validate(["x", "==", "__import__('os')"]), pa.array([1]))
