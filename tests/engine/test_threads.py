"""Idle threads help with a block, which changes neither its result nor its first error."""

import threading

import numpy as np
import pytest
from helpers import assert_reduces, bits, lists, parquet, refused, rows

import dpca
from dpca.engine.threads import Pool, helped_map


def in_pool(function, items):
    with Pool(3) as pool:
        return pool.submit(lambda: list(helped_map(function, items, 12))).result()


def test_idle_threads_take_items_and_the_order_stays():
    all_three = threading.Barrier(3, timeout=60)

    def double(item):
        if item < 3:
            all_three.wait()
        return 2 * item

    assert in_pool(double, range(12)) == list(range(0, 24, 2))


def test_the_first_failure_is_raised_although_a_later_one_came_sooner():
    later_failed = threading.Event()

    def fail(item):
        assert item or later_failed.wait(60)
        later_failed.set()
        raise ValueError(f"item {item}")

    with pytest.raises(ValueError, match="item 0"):
        in_pool(fail, range(12))


@pytest.mark.parametrize("output", ["parquet", "zarr"])
def test_one_row_group_gives_the_same_bits_on_any_number_of_workers(small_blocks, output):
    x = rows(2000, 8)
    parquet("x.parquet", {"id": np.arange(2000), "v": lists(x)})
    assert dpca.plan("x.parquet", workers=4).items() >= {"blocks": 1, "workers": 4}.items()
    one, four = (dpca.reduce("x.parquet", f"{n}", workers=n, format=output) for n in (1, 4))
    assert bits(one) == bits(four)
    assert_reduces(four, x)
    x[700::50, 3] = np.nan
    refused("row 700 of", parquet("gaps.parquet", {"v": lists(x)}), workers=4)
