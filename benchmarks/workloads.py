"""The stores that the benchmarks read, and their exact variances."""

import json
import os
import shutil
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import zarr

DATA = Path(os.environ.get("DPCA_BENCHMARK_DATA", Path(__file__).parent / "data"))
COMPONENTS = 32
CHUNK_BYTES = 2**25


@dataclass(frozen=True)
class Workload:
    """Normal rows whose variances fall as i^-decay along random axes, with means of order 1."""

    rows: int
    columns: int
    dtype: str = "float32"
    storage: str = "zstd"
    distinct: int = 0
    """If not zero, the store is this many chunks, hard-linked over and over."""
    chunks: tuple[int, int] | None = None
    components: int = COMPONENTS
    decay: float = 1.4

    @property
    def chunk_rows(self):
        if self.chunks:
            return self.chunks[0]
        return 2 ** round(np.log2(CHUNK_BYTES / self.columns / np.dtype(self.dtype).itemsize))

    def blocks(self, rows):
        random, d = np.random.default_rng(0), self.columns
        rank = d if d <= 2048 else 1000
        axes = np.linalg.qr(random.standard_normal((d, rank), np.float32))[0].T
        floats = np.result_type(self.dtype, np.float32)
        mixing = (np.arange(1, rank + 1)[:, None] ** (-self.decay / 2) * axes).astype(floats)
        mean = random.standard_normal(d).astype(floats)
        for start in range(0, rows, self.chunk_rows):
            scores = random.standard_normal((min(self.chunk_rows, rows - start), rank), floats)
            block = scores @ mixing + mean
            yield block if block.dtype == self.dtype else _quantized(block - mean)

    def make(self, name):
        """The path of the store, and its true variances. Both are made once."""
        path, truth = DATA / name, DATA / f"{name}.json"
        if not truth.exists():
            shutil.rmtree(path, ignore_errors=True)
            path.mkdir(parents=True)
            write = self._parquet if self.storage == "parquet" else self._zarr
            truth.write_text(json.dumps(self._variances(write(path))[: self.components].tolist()))
        return path, np.array(json.loads(truth.read_text()))

    def _zarr(self, path):
        array = zarr.create_array(
            path,
            shape=(self.rows, self.columns),
            dtype=self.dtype,
            chunks=self.chunks or (self.chunk_rows, self.columns),
            shards=(4 * self.chunk_rows, self.columns) if self.storage == "sharded" else None,
            compressors=None if self.storage == "raw" else "auto",
        )
        count = -(-self.rows // self.chunk_rows)
        distinct = self.distinct or count
        for index, block in enumerate(self.blocks(min(self.rows, distinct * self.chunk_rows))):
            array[index * self.chunk_rows : index * self.chunk_rows + len(block)] = block
            copies = range(index + distinct, count, distinct)
            for copy in copies:
                (path / f"c/{copy}").mkdir()
                os.link(path / f"c/{index}/0", path / f"c/{copy}/0")
            yield block, 1 + len(copies)

    def _parquet(self, path):
        import pyarrow as pa
        import pyarrow.parquet as pq

        for index, block in enumerate(self.blocks(self.rows)):
            offsets = np.arange(0, block.size + 1, self.columns, dtype=np.int32)
            ids = index * self.chunk_rows + np.arange(len(block))
            table = {"id": ids, "embedding": pa.ListArray.from_arrays(offsets, block.ravel())}
            pq.write_table(pa.table(table), path / f"part-{index:05}.parquet")
            yield block, 1

    def _variances(self, blocks):
        """By plain float64 arithmetic that shares nothing with dpca."""
        if self.columns > 4096:
            return _by_subspace_iteration(
                np.vstack([block for block, _ in blocks]), self.components
            )
        origin, total, scatter = None, 0, 0
        for block, copies in blocks:
            origin = block.mean(axis=0, dtype=np.float64) if origin is None else origin
            shifted = block - origin
            total, scatter = (
                total + copies * shifted.sum(0),
                scatter + copies * (shifted.T @ shifted),
            )
        covariance = (scatter - np.outer(total, total) / self.rows) / (self.rows - 1)
        return np.linalg.eigvalsh(covariance)[::-1]


def _quantized(block):
    return (300 * block + 128).clip(0, 255).astype(np.uint8)


def _by_subspace_iteration(x, count):
    """Run until the variances stand still at 1e-9."""
    mean, before = x.mean(axis=0, dtype=np.float64), np.inf
    image = np.random.default_rng(1).standard_normal((x.shape[1], 3 * count))
    while True:
        basis = np.linalg.qr(image)[0]
        centred = (x[start : start + 250] - mean for start in range(0, len(x), 250))
        image = sum(rows.T @ (rows @ basis) for rows in centred) / (len(x) - 1)
        variances = np.linalg.eigvalsh(basis.T @ image)[::-1][:count]
        if np.max(np.abs(before / variances - 1)) < 1e-9:
            return variances
        before = variances


def linked(chunks, **options):
    return Workload(chunks * 32768, 256, distinct=32, **options)


WORKLOADS = {
    "256": Workload(2_000_000, 256),
    "64": Workload(8_000_000, 64),
    "768": Workload(666_667, 768),
    "2048": Workload(250_000, 2048),
    "float64": Workload(1_000_000, 256, "float64"),
    "uint8": Workload(2_000_000, 256, "uint8", chunks=(65536, 256)),
    "raw": Workload(2_000_000, 256, storage="raw"),
    "parquet": Workload(2_000_000, 256, storage="parquet"),
    "20GB": linked(600),
    "steep": linked(600, decay=3),
    "wide": Workload(2_500, 60_000, chunks=(125, 60_000)),
    "large": Workload(50_000, 20_000, chunks=(500, 20_000)),
}
