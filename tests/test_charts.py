from hypothesis import given
from hypothesis import strategies as st

from acceptance.reporting.charts import BOTTOM, TOP, Line, _chart


def chart_of(values):
    return _chart("Loss", [Line("rank 0", list(enumerate(values, 1)))])


def test_ticks_are_round_numbers():
    chart = chart_of([9.7, *[5.0] * 98, 0.9])
    assert [label for _, label in chart.y_ticks] == ["2", "4", "6", "8", "10"]
    assert [label for _, label in chart.x_ticks] == ["20", "40", "60", "80", "100"]


@given(st.lists(st.floats(width=32), min_size=1, max_size=12))
def test_any_losses_get_distinct_ticks_within_the_chart(values):
    ticks = chart_of(values).y_ticks
    assert 2 <= len({label for _, label in ticks}) == len(ticks) <= 8
    assert all(TOP <= height <= BOTTOM for height, _ in ticks)
