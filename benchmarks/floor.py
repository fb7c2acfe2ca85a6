"""The least that a `reduce` can cost: floor.py KIND SOURCE COMPONENTS.

Two bare decodes, the symmetric product, the eigenvectors, the projection and the write, each timed
alone on every core with its data in place. CSV is parsed once. Prints the seconds as JSON.
"""

import json
import os
import sys
import tempfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numcodecs
import numpy as np
from threadpoolctl import threadpool_limits

TILE_ROWS = 4096
SLAB_BYTES = 2**22
local = threading.local()


def buffer(name, size):
    if len(getattr(local, name, ())) < size:
        setattr(local, name, np.empty(size + 2**20, np.uint8))
    return getattr(local, name)[:size]


def read(file, start=0, size=None):
    with open(file, "rb") as stream:
        stream.seek(start)
        room = buffer("stored", size or os.path.getsize(file))
        return room[: stream.readinto(room)]


def arrays(path):
    """Give an array's shape and type, and a function for each chunk that decodes it."""
    if path.suffix == ".npy":
        x = np.load(path, mmap_mode="r")
        starts = range(0, x.nbytes, SLAB_BYTES)
        return x.shape, x.dtype, [lambda at=at: read(path, at, SLAB_BYTES) for at in starts]
    metadata = json.loads((path / "zarr.json").read_text())
    dtype = np.dtype(metadata["data_type"])
    size = np.prod(metadata["chunk_grid"]["configuration"]["chunk_shape"]) * dtype.itemsize

    def decode(file):
        numcodecs.Zstd().decode(read(file), buffer("values", size))

    return metadata["shape"], dtype, [lambda f=file: decode(f) for file in path.glob("c/*/*")]


def tables(path, kind):
    """Give the same for a table, read by polars, which is fastest and uses every core by itself."""
    import polars as pl

    scan = pl.scan_csv if kind == "csv" else pl.scan_parquet
    table = scan(f"{path}/*.{kind}").drop("id")
    head = table.head(1).collect()
    row = head.to_numpy()[0] if head.width > 1 else head.item().to_numpy()
    shape = table.select(pl.len()).collect().item(), len(row)
    return shape, row.dtype, [lambda: [None for _ in table.collect_batches()]]


def main(kind, path, components):
    (rows, width), dtype, decoders = arrays(path) if kind == "array" else tables(path, kind)
    tile = np.random.default_rng(0).standard_normal((TILE_ROWS, width), dtype)
    weights = tile[:components].T.copy()
    tiles = round(rows / TILE_ROWS)
    scores = tile @ weights
    scatter = (tile.T @ tile).astype(float)

    def into(name, shape):
        return buffer(name, np.prod(shape) * dtype.itemsize).view(dtype).reshape(shape)

    with tempfile.TemporaryDirectory(dir=path.parent) as folder:

        def write():
            # Over the thread's last file, so that neither fresh pages nor the disk count.
            file = os.open(f"{folder}/{threading.get_ident()}", os.O_WRONLY | os.O_CREAT)
            os.write(file, scores)
            os.close(file)

        steps = {
            "decode": decoders,
            "product": [lambda: np.matmul(tile.T, tile, out=into("gram", scatter.shape))] * tiles,
            "decode again": [] if kind == "csv" else decoders,
            "project": [lambda: np.matmul(tile, weights, out=into("scores", scores.shape))] * tiles,
            "write": [write] * tiles,
        }
        seconds = {}
        with ThreadPoolExecutor(os.cpu_count()) as pool, threadpool_limits(1):
            for name, tasks in steps.items():
                began = time.perf_counter()
                for _ in pool.map(lambda task: task() is None, tasks):
                    pass
                seconds[name] = time.perf_counter() - began
    began = time.perf_counter()
    np.linalg.eigh(scatter)
    print(json.dumps(seconds | {"eigenvectors": time.perf_counter() - began}))


if __name__ == "__main__":
    main(sys.argv[1], Path(sys.argv[2]), int(sys.argv[3]))
