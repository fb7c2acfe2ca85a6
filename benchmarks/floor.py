"""The least that the job can cost: two bare decodes, the symmetric product, the projection and
the write, each timed alone with its data in place. Prints the seconds as JSON."""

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

TILE_ROWS = 2048


def parquet_reader(path):
    import pyarrow.parquet as pq

    def decode(file):
        column = pq.ParquetFile(file).read(["embedding"], use_threads=False)["embedding"].chunk(0)
        return np.from_dlpack(column.values).reshape(len(column), -1)

    return sorted(path.glob("*.parquet")), decode


def zarr_reader(path):
    metadata, local = json.loads((path / "zarr.json").read_text()), threading.local()
    shape = metadata["chunk_grid"]["configuration"]["chunk_shape"]

    def decode(file):
        if not hasattr(local, "values"):
            local.values = np.empty(shape, metadata["data_type"])
            local.stored = np.empty(local.values.nbytes + 2**20, np.uint8)
        with open(file, "rb") as stream:
            if len(metadata["codecs"]) == 1:
                stream.readinto(local.values.data.cast("B"))
            else:
                numcodecs.Zstd().decode(local.stored[: stream.readinto(local.stored)], local.values)
        return local.values

    return sorted(path.glob("c/*/0"), key=lambda file: int(file.parent.name)), decode


def main(path, components, workers):
    files, decode = (zarr_reader if (path / "zarr.json").exists() else parquet_reader)(path)
    block = decode(files[0]).copy()
    # Bytes are multiplied exactly in float32, and their scores are float64.
    kinds = (block.dtype, block.dtype) if block.dtype.kind == "f" else ("f4", "f8")
    tiles, projected = (
        np.array_split(block.astype(kind), range(TILE_ROWS, len(block), TILE_ROWS))
        for kind in kinds
    )
    weights = np.linalg.qr(np.cov(block[:TILE_ROWS].T)[:, :components])[0].astype(kinds[1])
    scores = np.vstack([(tile - tile.mean(axis=0)) @ weights for tile in projected])
    blosc = numcodecs.Blosc("lz4", 5, numcodecs.Blosc.SHUFFLE)

    with tempfile.TemporaryDirectory(dir=path.parent) as folder:

        def write(_):
            # Over the thread's last file, so that neither fresh pages nor the disk count.
            file = os.open(f"{folder}/{threading.get_ident()}", os.O_WRONLY | os.O_CREAT)
            os.write(file, blosc.encode(scores))
            os.close(file)

        steps = {
            "decode": decode,
            "product": lambda _: [tile.T @ tile for tile in tiles] and None,
            "decode again": decode,
            "project": lambda _: [tile @ weights for tile in projected] and None,
            "write": write,
        }
        seconds = {}
        with ThreadPoolExecutor(workers) as pool, threadpool_limits(1):
            for name, step in steps.items():
                began = time.perf_counter()
                for _ in pool.map(lambda file, step=step: step(file) is None, files):
                    pass
                seconds[name] = time.perf_counter() - began
    print(json.dumps(seconds))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]), int(sys.argv[3]) if sys.argv[3:] else os.cpu_count())
