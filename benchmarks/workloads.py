"""The inputs of the benchmarks, and their exact variances."""

import hashlib
import json
import os
import shutil
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np

DATA = Path(os.environ.get("DPCA_BENCHMARK_DATA", Path(__file__).parent / "data"))
CHUNK_BYTES = 2**25
GAPS = 0.05
WHERE = "event_ts < '2026-10-01'"
TABLES = ("list", "columns", "csv")


@dataclass(frozen=True)
class Workload:
    """Normal rows whose variances fall as i^-decay along random axes."""

    rows: int
    columns: int
    dtype: str = "float32"
    storage: str = "zstd"
    """It is Zarr as zstd, raw, sharded or in its default chunks; npy; or one of `TABLES`."""
    components: int = 32
    decay: float = 1.4
    offset: float = 1.0
    """The size of the means, where the first component has a deviation of 1."""
    chunks: tuple[int, int] | None = None
    files: int = 1
    writer: str = "pyarrow"
    """A table is written by pyarrow or polars, with its default row groups and compression."""
    copies: int = 1
    """The store holds the rows so many times over, as hard links where the format allows."""
    seed: int = 0
    levels: tuple[int, ...] = ()
    """A raw table has so many levels in each categorical column. It also has `GAPS`, and days."""
    sample: int | None = None
    """So many rows are enough for the fit."""

    @property
    def flags(self):
        flags = ["--components", self.components]
        if self.sample:
            flags += ["--fit-rows", self.sample]
        if self.levels:
            flags += ["--missing", "mean", "--categorical", "c*", "--standardize"]
            flags += ["--fit-where", WHERE]
        return flags

    @property
    def size(self):
        return self.copies * self.rows * self.columns * np.dtype(self.dtype).itemsize

    @property
    def chunk_rows(self):
        if self.chunks:
            return self.chunks[0]
        return 2 ** round(np.log2(CHUNK_BYTES / self.columns / np.dtype(self.dtype).itemsize))

    def matrix(self):
        random = np.random.default_rng(self.seed)
        d = self.columns
        rank = d if d <= 3500 else 1000
        axes = np.linalg.qr(random.standard_normal((d, rank), np.float32))[0].T
        mixing = (np.arange(1, rank + 1)[:, None] ** (-self.decay / 2) * axes).astype(self.dtype)
        mean = self.offset * random.standard_normal(d)
        x = np.empty((self.rows, d), self.dtype)
        for block in np.array_split(x, -(-x.nbytes // CHUNK_BYTES)):
            block[:] = random.standard_normal((len(block), rank), self.dtype) @ mixing + mean
        return x.round(6) if self.storage == "csv" else x

    def raw_table(self, x, path):
        """Write a raw table, and return its prepared rows of before October."""
        import polars as pl

        random = np.random.default_rng(self.seed)
        n = len(x)
        # The levels follow the numbers, and some are rare.
        ranks = np.argsort(np.argsort(x[:, : len(self.levels)], axis=0), axis=0) / n
        codes = ((ranks + random.random(ranks.shape)) ** 2 / 4 * self.levels).astype(int)
        x[random.random(x.shape, np.float32) < GAPS] = np.nan
        times = np.datetime64("2026-01-01", "us") + np.arange(n) * (365 * 86400 * 10**6 // n)
        table = pl.from_numpy(x, [f"x{j}" for j in range(self.columns)]).fill_nan(None)
        names = {f"c{j}": "level " + pl.Series(c).cast(str) for j, c in enumerate(codes.T)}
        table = table.with_columns(id=np.arange(n), event_ts=times, **names)
        for index, part in enumerate(table.iter_slices(-(-n // self.files))):
            file = path / f"part-{index:05}.parquet"
            part.write_parquet(file, use_pyarrow=self.writer == "pyarrow", compression="snappy")
        x, codes = (each[times < np.datetime64("2026-10-01")] for each in (x, codes))
        x = np.nan_to_num(x - np.nanmean(x, axis=0))
        ones = np.hstack([column[:, None] == np.unique(column) for column in codes.T])
        return np.hstack([x / x.std(axis=0, ddof=1), ones / np.sqrt(ones.sum(0) / (len(x) - 1))])

    def variances(self, x):
        """Find the variances by plain float64 arithmetic that shares nothing with dpca."""
        mean = x.mean(axis=0, dtype=float)
        blocks = np.array_split(x, -(-x.nbytes // CHUNK_BYTES))
        if self.columns > 4096:
            squares = _by_subspace_iteration(blocks, mean, self.components)
        else:
            scatter = sum(rows.T @ rows for rows in _centred(blocks, mean))
            squares = np.linalg.eigvalsh(scatter)[::-1][: self.components]
        return self.copies * squares / (self.copies * len(x) - 1)

    @property
    def folder(self):
        return DATA / f"{self.storage}-{hashlib.sha1(repr(self).encode()).hexdigest()[:8]}"

    def make(self):
        """Give the path of the store, and its true variances. Both are made once."""
        path = self.folder / ("source.npy" if self.storage == "npy" else "source")
        if not (truth := self.folder / "variances.json").exists():
            shutil.rmtree(self.folder, ignore_errors=True)
            (path if self.storage in TABLES else self.folder).mkdir(parents=True)
            write = self._tables if self.storage in TABLES else self._array
            if self.levels:
                x = self.raw_table(self.matrix(), path)
            else:
                x = self.matrix()
                write(x, path)
            truth.write_text(json.dumps(self.variances(x).tolist()))
        return path, np.array(json.loads(truth.read_text()))

    def _array(self, x, path):
        import zarr

        shape = (self.copies * len(x), self.columns)
        chunks = (self.chunk_rows, self.columns)
        if self.storage == "npy":
            array = np.lib.format.open_memmap(path, "w+", x.dtype, shape)
        else:
            array = zarr.create_array(
                path,
                shape=shape,
                dtype=x.dtype,
                chunks="auto" if self.storage == "default" else self.chunks or chunks,
                shards=(4 * self.chunk_rows, self.columns) if self.storage == "sharded" else None,
                compressors=None if self.storage == "raw" else "auto",
            )
        count, rest = divmod(len(x), self.chunk_rows)
        can_link = self.storage in ("zstd", "raw") and not rest
        for copy in range(self.copies):
            if not (copy and can_link):
                array[copy * len(x) : (copy + 1) * len(x)] = x
                continue
            for index in range(count):
                first = path / f"c/{index}"
                again = path / f"c/{copy * count + index}"
                shutil.copytree(first, again, copy_function=os.link)

    def _tables(self, x, path):
        import polars as pl
        import pyarrow as pa
        import pyarrow.parquet as pq

        suffix = "csv" if self.storage == "csv" else "parquet"
        for index, ids in enumerate(np.array_split(np.arange(len(x)), self.files)):
            block = x[ids]
            file = path / f"part-0-{index:05}.{suffix}"
            if self.storage == "list":
                ends = np.arange(0, block.size + 1, self.columns, dtype=np.int32)
                vectors = pa.ListArray.from_arrays(ends, block.ravel())
                table = pa.table({"id": [f"doc-{i:08}" for i in ids], "embedding": vectors})
            else:
                table = pa.table({"id": ids, **{f"x{j}": c for j, c in enumerate(block.T)}})
            if self.storage == "csv":
                pl.from_arrow(table).write_csv(file)
            elif self.writer == "polars":
                pl.from_arrow(table).write_parquet(file)
            else:
                pq.write_table(table, file)
            for copy in range(1, self.copies):
                os.link(file, path / f"part-{copy}-{index:05}.{suffix}")


def _centred(blocks, mean):
    return (block - mean for block in blocks)


def _by_subspace_iteration(blocks, mean, count):
    """Run until the sums of squares stand still at 1e-9."""
    image = np.random.default_rng(1).standard_normal((len(mean), 3 * count))
    before = np.inf
    while True:
        basis = np.linalg.qr(image)[0]
        image = sum(rows.T @ (rows @ basis) for rows in _centred(blocks, mean))
        squares = np.linalg.eigvalsh(basis.T @ image)[::-1][:count]
        if np.max(np.abs(before / squares - 1)) < 1e-9:
            return squares
        before = squares


def linked(chunks, **options):
    """Describe an array of so many chunks of 32 MB, of which 32 are distinct."""
    return Workload(32 * 32768, 256, copies=round(chunks / 32), **options)


JOBS = {
    "embeddings": Workload(160_000, 1536, storage="list", components=256, files=8),
    "columns": Workload(600_000, 200, "float64", "columns", 20, files=6),
    "small files": Workload(600_000, 40, "float64", "columns", 10, files=3000),
    "csv": Workload(600_000, 50, "float64", "csv", 10),
    "npy": Workload(400_000, 768, storage="npy", components=128),
    "zarr": Workload(400_000, 768, components=128),
    "default chunks": Workload(400_000, 384, storage="default", components=64),
}
RAW = Workload(
    600_000, 200, "float64", "columns", 20, files=6, levels=(2, 3, 4, 5, 8, 12, 20, 30, 50, 80)
)
WIDE = {
    "wide": Workload(2_500, 60_000, chunks=(125, 60_000)),
    "large": Workload(50_000, 20_000, chunks=(500, 20_000)),
}
SHAPES = {
    "digits' shape": Workload(1_797, 64, "float64", components=21),
    "20k x 100": Workload(20_000, 100, "float64", components=10),
    "100k x 128": Workload(100_000, 128, components=32),
    "1M x 256": Workload(1_000_000, 256, components=32),
    "100k x 768": Workload(100_000, 768, components=128),
    "20k x 3,072": Workload(20_000, 3072, components=256),
    "wide": WIDE["wide"],
}


def drawn(workload, seed):
    """Draw a workload of the same kind and about the same size, with all else afresh."""
    random = np.random.default_rng([seed, workload.rows, workload.columns, len(workload.storage)])

    def near(number, spread):
        return max(1, round(number * spread ** random.uniform(-1, 1)))

    rows = near(workload.rows, 1.2)
    columns = near(workload.columns, 1.15)
    chunk_rows = near(workload.chunk_rows, 3)
    is_chunked = workload.storage == "zstd"
    if is_chunked and rows > 10 * chunk_rows:
        rows -= rows % chunk_rows
    return replace(
        workload,
        rows=rows,
        columns=columns,
        components=near(workload.components, 1.15),
        decay=round(random.uniform(0.8, 1.4), 2),
        offset=round(10 ** random.uniform(-2, 0), 2),
        chunks=(chunk_rows, columns) if is_chunked else None,
        files=near(workload.files, 1.3 if workload.files > 100 else min(workload.files, 8)),
        writer=str(random.choice(["pyarrow", "polars"])),
        seed=seed,
    )
