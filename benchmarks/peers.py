"""A job with a peer: peers.py PEER DOOR KIND SOURCE OUT COMPONENTS [MODEL [SAMPLE]].

Prints the variances as JSON. It runs in an environment of its own, without dpca, and imports only
what the job needs.
"""

import json
import os
import pickle
import sys

import numpy as np

LOOP_BYTES = 2**29
ITERATIONS = 9
"""scikit-learn's randomized solver gets so many. With its 7, wide data is not within 1e-4."""


class Faiss:
    """This gives FAISS's PCA the methods of scikit-learn's."""

    def __init__(self, k):
        self.k = k

    def fit(self, x):
        import faiss

        self.pca = faiss.PCAMatrix(x.shape[1], self.k)
        self.pca.max_points_per_d = len(x)  # by default it fits on a sample
        self.pca.train(x)
        squares = faiss.vector_to_array(self.pca.eigenvalues)[: self.k]
        self.explained_variance_ = squares / (len(x) - 1)
        return self

    def transform(self, x):
        return self.pca.apply(x)

    def inverse_transform(self, scores):
        return self.pca.reverse_transform(scores)

    def __getstate__(self):
        import faiss

        writer = faiss.VectorIOWriter()
        faiss.write_VectorTransform(self.pca, writer)
        return vars(self) | {"pca": faiss.vector_to_array(writer.data)}

    def __setstate__(self, state):
        import faiss

        reader = faiss.VectorIOReader()
        faiss.copy_array_to_vector(state["pca"], reader.data)
        vars(self).update(state, pca=faiss.read_VectorTransform(reader))


def estimator(peer, k, shape):
    if peer == "FAISS":
        return Faiss(k)
    if peer == "intelex loop":
        from sklearnex.preview.decomposition import IncrementalPCA

        return IncrementalPCA(k)
    if peer == "intelex":
        from sklearnex.decomposition import PCA
    else:
        from sklearn.decomposition import PCA
    if shape[1] > 4096:
        return PCA(k, svd_solver="randomized", iterated_power=ITERATIONS, random_state=0)
    return PCA(k, svd_solver="covariance_eigh")


class Arrays:
    """This reads and writes .npy files or Zarr arrays."""

    def __init__(self, source, out):
        self.out = out
        self.is_npy = source.endswith(".npy")
        if self.is_npy:
            self.array = np.load(source, mmap_mode="r")
        else:
            import zarr

            self.array = zarr.open_array(source, mode="r")

    def read(self):
        return self.array[:]

    def blocks(self):
        chunk = 1 if self.is_npy else self.array.chunks[0]
        step = max(1, LOOP_BYTES * self.array.shape[0] // self.array.nbytes // chunk)
        starts = range(0, self.array.shape[0], step * chunk)
        return (self.array[start : start + step * chunk] for start in starts)

    def write(self, values, number=0):
        if self.is_npy:
            os.makedirs(self.out, exist_ok=True)
            np.save(f"{self.out}/{number}.npy", values)
        else:
            stored(f"{self.out}/{number}", values.shape, values.dtype)[:] = values


def stored(out, shape, dtype, rows=32768):
    """Create an array with the same fast codec as dpca's scores."""
    import zarr

    blosc = zarr.codecs.BloscCodec(cname="lz4", shuffle="shuffle")
    chunks = (rows, shape[1])
    return zarr.create_array(out, shape=shape, chunks=chunks, dtype=dtype, compressors=blosc)


class Tables:
    """This reads CSV or Parquet files and writes Parquet, with polars."""

    def __init__(self, source, out, kind):
        self.source = source
        self.out = out
        self.kind = kind

    def read(self, files=None):
        import polars as pl

        scan = pl.scan_csv if self.kind == "csv" else pl.scan_parquet
        table = scan(files or f"{self.source}/*.{self.kind}").collect()
        self.ids = table.select("id")
        table = table.drop("id")
        if table.width > 1:
            return table.to_numpy(order="c")
        return table.to_series().explode().to_numpy().reshape(len(table), -1)

    def blocks(self):
        files = sorted(entry.path for entry in os.scandir(self.source))
        step = max(1, LOOP_BYTES // os.path.getsize(files[0]))
        return (self.read(files[start : start + step]) for start in range(0, len(files), step))

    def write(self, values, number=0):
        import polars as pl

        if "://" not in self.out:
            os.makedirs(self.out, exist_ok=True)
        table = self.ids.hstack(pl.from_numpy(values))
        table.write_parquet(f"{self.out}/{number}.parquet", compression="uncompressed")


def with_dask(source, out, k, is_cluster):
    import dask
    import dask.array as da
    from threadpoolctl import threadpool_limits

    if is_cluster:
        from distributed import Client

        client = Client(host="127.0.0.1", dashboard_address="127.0.0.1:0", threads_per_worker=1)
    x = da.from_zarr(source)
    with threadpool_limits(1):
        mean, covariance = dask.compute(x.mean(axis=0, dtype="f8"), da.cov(x, rowvar=False))
        variances, axes = np.linalg.eigh(covariance)
        scores = (x - mean.astype(x.dtype)) @ axes[:, ::-1][:, :k].astype(x.dtype)
        da.store(scores, stored(out, scores.shape, x.dtype, x.chunks[0][0]), lock=False)
    if is_cluster:
        client.close()
    return variances[::-1][:k]


def raw_table(source, out, k):
    """Fit a raw table. polars encodes the text, several times faster than scikit-learn would."""
    from datetime import datetime

    import polars as pl
    from sklearn.compose import make_column_transformer
    from sklearn.impute import SimpleImputer
    from sklearn.pipeline import make_pipeline
    from sklearn.preprocessing import OneHotEncoder, StandardScaler

    table = pl.read_parquet(f"{source}/*.parquet")
    numbers, texts = ([n for n in table.columns if n[0] == first] for first in "xc")
    codes = pl.col(texts).cast(pl.Categorical).to_physical()
    x = table.select(*numbers, codes).to_numpy()
    fitted = x[(table["event_ts"] < datetime(2026, 10, 1)).to_numpy()]
    encoder = OneHotEncoder(handle_unknown="ignore", sparse_output=False)
    columns = make_column_transformer(
        (SimpleImputer(), slice(0, len(numbers))), (encoder, slice(len(numbers), None))
    )
    pca = estimator("scikit-learn", k, x.shape)
    scores = make_pipeline(columns, StandardScaler(copy=False), pca).fit(fitted).transform(x)
    data = Tables(source, out, "parquet")
    data.ids = table.select("id", "event_ts")
    data.write(scores)
    return [np.nan]  # its levels are scaled otherwise


def on_a_sample(source, out, k, sample):
    """Fit on evenly spaced chunks, and then project a block at a time."""
    data = Arrays(source, out)
    rows = data.array.shape[0]
    chunk = data.array.chunks[0]
    starts = np.linspace(0, rows // chunk - 1, sample // chunk).astype(int) * chunk
    pca = Faiss(k).fit(np.concatenate([data.array[at : at + chunk] for at in starts]))
    for number, block in enumerate(data.blocks()):
        data.write(pca.transform(block), number)
    return pca.explained_variance_


def main(peer, door, kind, source, out, k, model=None, sample=None):
    if door == "raw":
        return raw_table(source, out, int(k))
    if sample:
        return on_a_sample(source, out, int(k), int(sample))
    if peer == "Dask by hand":
        return with_dask(source, out, int(k), door == "cluster")
    data = Arrays(source, out) if kind == "array" else Tables(source, out, kind)
    if door in ("transform", "reconstruct"):
        with open(model, "rb") as file:
            pca = pickle.load(file)
        data.write((pca.transform if door == "transform" else pca.inverse_transform)(data.read()))
    elif peer.endswith("loop"):
        pca = estimator(peer, int(k), None)
        for block in data.blocks():
            pca.partial_fit(block)
        for number, block in enumerate(data.blocks()):
            data.write(pca.transform(block), number)
    else:
        if door == "dask":
            import dask.array as da

            data.read = da.from_zarr(source).compute
        x = data.read()
        pca = estimator(peer, int(k), x.shape).fit(x)
        if door == "fit":
            with open(model, "wb") as file:
                pickle.dump(pca, file)
        else:
            data.write(pca.transform(x))
    return pca.explained_variance_


if __name__ == "__main__":
    print(json.dumps(np.asarray(main(*sys.argv[1:])).tolist()))
