"""Every summary gives the same under any split and any order of merging, empty parts included."""

from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st
from numpy.testing import assert_allclose, assert_array_equal

from dpca.drift.profile import Sums
from dpca.linalg import Diagonal, Float32Moments, Marginals, Moments, Rows, Sample, Triangle

shapes = st.tuples(st.integers(2, 80), st.integers(1, 7))


def normal(shape):
    return np.random.default_rng(shape).normal(size=shape)


def merged(x, summarize, data, merge=lambda first, second: first.merge(second)):
    cuts = sorted(data.draw(st.lists(st.integers(0, len(x)), max_size=6)))
    parts = [summarize(x[a:b]) for a, b in pairwise([0, 0, *cuts, len(x)])]
    parts = list(data.draw(st.permutations(parts)))
    while len(parts) > 1:
        at = data.draw(st.integers(0, len(parts) - 2))
        parts[at : at + 2] = [merge(*parts[at : at + 2])]
    return parts[0]


@pytest.mark.parametrize("kind", [Moments, Float32Moments, Triangle, Diagonal])
@given(shapes, st.sampled_from([0, 1]), st.integers(1, 20), st.data())
def test_second_moments(kind, shape, is_far, tile, data):
    dtype, offset, error = ("f4", 1e3, 1e-4) if kind is Float32Moments else ("f8", 1e9, 1e-11)
    x = (normal(shape) + is_far * offset).astype(dtype)
    whole = merged(x, lambda part: kind.of(Rows(part), tile), data)
    shifted = x.astype(float) - x[0]
    centred = shifted - shifted.mean(axis=0)
    assert whole.count == len(x)
    assert_allclose(whole.mean.origin - x[0] + whole.mean.offset, shifted.mean(0), atol=error / 100)
    assert_allclose(whole.squares(), np.sum(centred**2, axis=0), atol=error)
    if kind is not Diagonal:
        scatter = whole.matrix.T @ whole.matrix if kind is Triangle else whole.matrix
        assert_allclose(scatter, centred.T @ centred, atol=error)


@given(shapes, st.data())
def test_a_sample_holds_the_lowest_tickets(shape, data):
    x = np.random.default_rng(shape).random(shape)
    nothing = Sample.empty(5, 1)
    sample = merged(x, lambda part: nothing.holding(part[:, 0], part), data)
    assert_array_equal(sample.values, x[np.argsort(x[:, 0])[:5]])


@given(shapes, st.data())
def test_marginals_and_their_counts(shape, data):
    x, cuts = normal(shape).round(1).astype("f4"), np.full((shape[1], 1), 0.05)
    assert_array_equal(merged(x, Marginals.of, data).values, np.sort(x.T))
    counts = merged(x, lambda part: Marginals.of(part).counts(cuts), data)
    assert counts.rows == len(x)
    assert_array_equal(counts.below.T, [np.sum(x < 0.05, axis=0)] * 2)


@given(shapes, st.data())
def test_sums_for_drift(shape, data):
    def sums(x):
        return Sums(len(x), np.sum(x > 1, 0), len(x), x[:, :1].sum(0), x.sum(0), np.sum(x**2, 0))

    x = normal(shape)
    for name, value in vars(merged(x, sums, data)).items():
        assert_allclose(value, getattr(sums(x), name), atol=1e-12)
