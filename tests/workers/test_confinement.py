from hypothesis import given
from hypothesis import strategies as st

from farm import FarmError
from farm.chunks import chunks
from farm.workers.confinement import confined_each, confining


def test_a_failure_in_a_group_is_only_its_own():
    with confining(lambda: None):
        first, failure, last = confined_each("reading", int, [(b"1",), (b"x",), (b"3",)], 60)
    assert (first, type(failure), last) == (1, FarmError, 3)


def test_a_group_that_outlasts_the_time_is_kept_whole():
    calls = [(bytes(10_000),)] * 5
    with confining(lambda: None):
        assert list(confined_each("measuring", len, calls, 0)) == [10_000] * 3


@given(st.lists(st.integers(0, 20)), st.integers(0, 30), st.integers(1, 4))
def test_chunks_keep_order_and_limits(sizes, most, count):
    found = list(chunks(sizes, int, most, count))
    assert [x for chunk in found for x in chunk] == sizes
    assert all(len(x) == 1 or (1 < len(x) <= count and sum(x) <= most) for x in found)
