"""What is past a limit is refused within a second."""

import pytest
from test_limits import PAST_A_LIMIT, pytestmark, under_a_cap  # noqa: F401


@pytest.mark.parametrize("name", PAST_A_LIMIT)
def test_within_a_second(name):
    make, message = PAST_A_LIMIT[name]
    outcome, seconds = under_a_cap(make())
    print(f"{name}: {seconds:.2f} s")
    assert message in outcome and seconds < 1
