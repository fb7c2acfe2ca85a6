import numpy as np
import pytest
from helpers import assert_fits, rows
from numpy.testing import assert_allclose

import dpca
from dpca.linalg import eigenpairs

SPECTRA = {
    "falling": np.arange(1.0, 121) ** -2,
    "plateaus": np.repeat([5.0, 1, 0], 40),
    "huge": 1e250 * np.linspace(2, 1, 120),
}


@pytest.fixture(autouse=True)
def at_any_size(monkeypatch):
    monkeypatch.setattr("dpca.linalg.eigen._PARTIAL_SIZES", range(2, 1000))


@pytest.mark.parametrize("count", [1, 25, 70, 120])
@pytest.mark.parametrize("spectrum", SPECTRA)
def test_the_leading_vectors_and_all_the_values(spectrum, count):
    true = SPECTRA[spectrum]
    axes = np.linalg.qr(np.random.default_rng(0).standard_normal((120, 120)))[0]
    matrix = axes * true @ axes.T
    values, vectors = eigenpairs(matrix.copy(), lambda _: count)
    assert_allclose(values, true, atol=1e-14 * true[0])
    vectors = vectors[:count]
    assert_allclose(vectors @ vectors.T, np.eye(count), atol=1e-12)
    assert_allclose(vectors @ matrix, values[:count, None] * vectors, atol=1e-13 * true[0])


@pytest.mark.parametrize("options", [{"components": 4}, {"threshold": 0.5}, {"threshold": 1}])
@pytest.mark.parametrize(("shape", "solver"), [((400, 60), "covariance"), ((60, 400), "gram")])
def test_fits(shape, solver, options):
    x = rows(*shape, decay=0.97)
    assert_fits(dpca.fit(x, solver=solver, **options), x)
