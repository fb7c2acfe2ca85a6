"""Tasks get one BLAS thread whoever comes and goes, and the caller gets its own number back."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
from helpers import rows, store
from threadpoolctl import ThreadpoolController

import dpca
from dpca.blas import _libraries, one_blas_thread
from dpca.solvers.statistics import SummaryPass


def blas_threads():
    return {library["num_threads"] for library in _libraries().info()}


@pytest.fixture(autouse=True)
def three_threads():
    with ThreadpoolController().limit(limits=3, user_api="blas"):
        yield


def test_threads_that_overlap_and_take_turns():
    with ThreadPoolExecutor(1) as first, ThreadPoolExecutor(1) as second:
        for early, late in [(first, second), (second, first), (first, second)]:
            one, other = one_blas_thread(), one_blas_thread()
            early.submit(one.__enter__).result()
            assert early.submit(blas_threads).result() == {1}
            late.submit(other.__enter__).result()
            early.submit(one.__exit__, None, None, None).result()
            assert late.submit(blas_threads).result() == {1}
            late.submit(other.__exit__, None, None, None).result()
            assert blas_threads() == {3}


def test_two_runs_at_once(small_blocks, monkeypatch):
    seen, on_block, together = set(), SummaryPass.on_block, threading.Barrier(2)

    def watched(*arguments):
        seen.update(blas_threads())
        return on_block(*arguments)

    def run(n):
        source = store(rows(n), f"{n}.zarr")
        together.wait()
        dpca.reduce(source, f"out{n}", workers=3)

    monkeypatch.setattr(SummaryPass, "on_block", watched)
    with ThreadPoolExecutor(2) as pool:
        list(pool.map(run, [1000, 4000]))
    assert (seen, blas_threads()) == ({1}, {3})
