"""When the Lanczos iteration may stop, on diagonal covariances: their eigenvalues are known."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from dpca.linalg import Subspace

ACCURACY = 5e-5


def passes_to_find(count, variances, widened_after=None):
    """Iterate until `count` variances are said to be accurate, and see that they are."""
    subspace = Subspace(len(variances), variances.sum())
    subspace.widen(count + 16 if widened_after is None else count // 2)
    for passes in range(1, 61):
        subspace.add(subspace.block * variances)
        if passes == widened_after:
            subspace.widen(count + 16)
        elif passes > 1 and count < subspace.size and subspace.is_accurate(count, ACCURACY, 0):
            assert_allclose(subspace.values[:count], np.sort(variances)[::-1][:count], ACCURACY)
            return passes
    pytest.fail("It did not converge.")


def plateau(*above, tail=0.5):
    return np.r_[above, np.ones(2000), np.linspace(tail, 0, 2500)]


@pytest.mark.parametrize("spike", [1, 1.0002, 1.001, 1.01, 1.1])
@pytest.mark.parametrize("leading", [(), (300, 20, 3)])
@pytest.mark.parametrize("tail", [0, 0.5])
def test_a_spike_above_a_plateau(spike, leading, tail):
    assert passes_to_find(5, plateau(*leading, spike, tail=tail)) <= 20


def test_restarts_do_not_stall_on_a_plateau():
    assert passes_to_find(5, plateau(tail=0.97)) <= 50


def test_starts_that_are_drawn_later_count_for_less():
    assert passes_to_find(12, plateau(*np.full(8, 1.001)), widened_after=12) > 15


@pytest.mark.parametrize("seed", range(40))
def test_any_spikes_above_any_plateau(seed):
    random = np.random.default_rng(seed)
    spikes = 1 + 10 ** random.uniform(-4, -2, random.integers(8))
    flat = np.ones(random.choice([10, 30, 1000]))
    variances = np.r_[spikes, flat, np.linspace(random.choice([0, 0.1, 0.6]), 0, 300)]
    assert passes_to_find(random.integers(1, 8), random.permutation(variances)) <= 25


@pytest.mark.parametrize("unit", [1, 1e-250, 1e250])
def test_a_decaying_spectrum_takes_few_passes(unit):
    assert passes_to_find(32, unit * np.arange(1, 20_001) ** -1.4) <= 6
