import tempfile
from functools import reduce
from itertools import pairwise

import numpy as np
import pytest
from helpers import oracle, store
from hypothesis import given, settings
from hypothesis import strategies as st
from numpy.testing import assert_allclose

import dpca
from dpca.engine import Machine
from dpca.errors import InputError
from dpca.linalg import Sample
from dpca.settings import FitSettings
from dpca.solvers import named, plan_projecting
from dpca.sources import Layout

DTYPES = ["f2", "f4", "f8", ">f8", "i1", "u1", "i2", ">i4", "u4", "i8", "u8", "?"]


@pytest.mark.usefixtures("small_blocks")
@settings(max_examples=60)
@given(st.integers(12, 90), st.integers(1, 14), st.sampled_from(DTYPES), st.booleans(), st.data())
def test_any_shape_dtype_and_chunking_agrees_with_the_svd(n, d, dtype, standardize, data):
    x = np.random.default_rng(n + d).uniform(0, 2 if dtype == "?" else 100, (n, d))
    x = (x > 1 if dtype == "?" else x).astype(dtype)
    turned, version = data.draw(st.booleans()), data.draw(st.sampled_from([2, 3]))
    stored = x.T if turned else x
    chunks = tuple(data.draw(st.integers(max(1, size // 6), size + 3)) for size in stored.shape)
    layout = {"zarr_format": version, "config": {"write_empty_chunks": True}}
    if version == 3 and data.draw(st.booleans()):
        layout["shards"] = (2 * chunks[0], 3 * chunks[1])
    k = data.draw(st.integers(1, min(n - 1, d)))
    with tempfile.TemporaryDirectory() as folder:
        source = store(stored, f"{folder}/x", chunks, **layout)
        result = dpca.reduce(
            source,
            f"{folder}/out",
            components=k,
            standardize=standardize,
            features_in_rows=turned,
            solver=data.draw(st.sampled_from(["auto", "tsqr"])),
        )
        model, scores = result.model, result.scores.compute()
    truth = oracle(x, standardize)
    assert_allclose(model.explained_variance, truth.variances[:k], rtol=1e-9, atol=1e-20)
    formula = (x.astype(float) - model.mean) / model.scale @ model.components.T
    assert_allclose(scores, formula, atol=1e-4 if scores.dtype == "f4" else 1e-10)


@given(
    st.integers(1, 10**7),
    st.integers(1, 3000),
    st.integers(1, 10**6),
    st.one_of(st.none(), st.integers(10**7, 10**10)),
    st.sampled_from(["covariance", "tsqr", None]),
)
def test_plans_cover_the_rows_within_the_budget(n, d, chunk_rows, memory, solver):
    layout = Layout(n, d, 4 * d, chunk_rows, decode_bytes=4 * d * min(chunk_rows, 1000))
    machine = Machine(cores=8, memory=10**12)

    def planned(**options):
        if solver is None:
            return plan_projecting(layout, min(n, d), FitSettings(**options), machine)
        return named(solver)[0].planned(layout, FitSettings(**options), machine).plan

    try:
        plans = [planned(memory=memory, workers=workers) for workers in (1, 8)]
    except InputError as error:
        needed = str(error).rpartition("`memory=")[2].split("'")[1]
        assert planned(memory=needed).blocks
        return
    plan = plans[0]
    assert plan.batch_rows == plans[1].batch_rows
    assert plan.worker_bytes <= (memory or machine.memory)
    edges, piece = plan.edges, plan.piece_rows(min(n, d))
    assert (edges[0], edges[-1]) == (0, n)
    assert all(a < b and a % piece == 0 for a, b in pairwise(edges))
    assert plan.decodes > 1 or all(edge % chunk_rows == 0 for edge in edges[:-1])


def test_a_merged_sample_is_uniform_over_uneven_blocks():
    edges, counts = [0, 10, 500, 520, 4000], np.zeros(4000)
    for trial in range(200):
        nothing = Sample.empty(100, 4000)
        draws = [(a, *nothing.draw(b - a, 10_000 * trial + a)) for a, b in pairwise(edges)]
        sample = reduce(Sample.merge, (nothing.holding(t, a + picks) for a, t, picks in draws))
        assert len(set(sample.values)) == 100
        counts[sample.values] += 1
    assert_allclose([counts[a:b].mean() for a, b in pairwise(edges)], 5, rtol=0.35)
