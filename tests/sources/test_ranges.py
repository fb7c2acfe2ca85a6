"""Sets of rows behave as Python's sets do."""

from itertools import pairwise

from hypothesis import given
from hypothesis import strategies as st

from dpca.sources import RowRanges

PAIRS = st.lists(st.tuples(st.integers(0, 30), st.integers(0, 30)), max_size=6)


def as_set(pairs):
    return {row for start, stop in pairs for row in range(start, stop)}


@given(PAIRS, PAIRS)
def test_union_difference_and_membership(first, second):
    a = RowRanges.of(first)
    b = RowRanges.of(second)
    assert as_set(a | b) == as_set(first) | as_set(second)
    assert as_set(a - b) == as_set(first) - as_set(second)
    assert {row for row in range(-1, 32) if row in a} == as_set(first)
    assert bool(a) == bool(as_set(first))


@given(PAIRS, PAIRS)
def test_the_same_rows_have_one_spelling(first, second):
    rows = RowRanges.of(first) - RowRanges.of(second)
    assert all(low < high for low, high in pairwise(rows.edges))
    assert rows == RowRanges.of((row, row + 1) for row in as_set(rows))
