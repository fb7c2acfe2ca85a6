"""The whole job with each peer: peers.py NAME SOURCE OUT COMPONENTS [ITERATIONS].

Prints the variances as JSON. It runs in an environment of its own, without dpca.
"""

import json
import sys
from pathlib import Path

import numpy as np
import zarr


def parquet_block(file):
    import pyarrow.parquet as pq

    column = pq.read_table(file, columns=["embedding"])["embedding"].combine_chunks()
    return column.flatten().to_numpy().reshape(len(column), -1)


def parquet_files(source):
    return sorted(Path(source).glob("*.parquet"))


def lazy(source):
    import dask
    import dask.array as da

    if not (files := parquet_files(source)):
        return da.from_zarr(source)
    import pyarrow.parquet as pq

    first = parquet_block(files[0])
    shapes = [(pq.read_metadata(file).num_rows, first.shape[1]) for file in files]
    blocks = map(dask.delayed(parquet_block), files)
    return da.concatenate(
        [da.from_delayed(b, s, first.dtype) for b, s in zip(blocks, shapes, strict=True)]
    )


def blocks(source):
    if files := parquet_files(source):
        return map(parquet_block, files)
    array = zarr.open_array(source, mode="r")
    return (array[i : i + array.chunks[0]] for i in range(0, array.shape[0], array.chunks[0]))


def output(out, rows, columns, chunk_rows, dtype):
    """With the same fast codec as dpca's scores."""
    blosc = zarr.codecs.BloscCodec(cname="lz4", shuffle="shuffle")
    return zarr.create_array(
        out, shape=(rows, columns), chunks=(chunk_rows, columns), dtype=dtype, compressors=blosc
    )


def score_type(x):
    """As in dpca and scikit-learn."""
    return x.dtype if x.dtype.kind == "f" else np.dtype("f8")


def store(scores, out, dtype):
    import dask.array as da

    da.store(
        scores.astype(dtype), output(out, *scores.shape, scores.chunks[0][0], dtype), lock=False
    )


def by_hand(source, out, k):
    import dask
    import dask.array as da
    from threadpoolctl import threadpool_limits

    x = lazy(source)
    with threadpool_limits(1):
        mean, covariance = dask.compute(x.mean(axis=0, dtype="f8"), da.cov(x, rowvar=False))
        variances, axes = np.linalg.eigh(covariance)
        dtype = score_type(x)
        store((x - mean.astype(dtype)) @ axes[:, ::-1][:, :k].astype(dtype), out, dtype)
    return variances[::-1][:k]


def dask_ml(source, out, k, iterations=None):
    from dask_ml.decomposition import PCA
    from threadpoolctl import threadpool_limits

    x = lazy(source)
    options = (
        {"svd_solver": "randomized", "iterated_power": iterations}
        if iterations
        else {"svd_solver": "full"}
    )
    with threadpool_limits(1):
        pca = PCA(k, random_state=0, **options)
        pca.power_iteration_normalizer = "auto"  # its transform asks scikit-learn for this
        store(pca.fit(x).transform(x), out, score_type(x))
    return pca.explained_variance_


def incremental(source, out, k):
    from sklearn.decomposition import IncrementalPCA

    pca, sizes = IncrementalPCA(k, copy=False), []
    for block in blocks(source):
        pca.partial_fit(block)
        sizes.append(len(block))
    scores = output(out, sum(sizes), k, sizes[0], score_type(block))
    for index, block in enumerate(blocks(source)):
        scores[index * sizes[0] : index * sizes[0] + len(block)] = pca.transform(block)
    return pca.explained_variance_


def in_memory(source, out, k, iterations=None):
    from sklearn.decomposition import PCA

    x = (
        np.vstack(list(blocks(source)))
        if parquet_files(source)
        else zarr.open_array(source, mode="r")[:]
    )
    options = (
        {"svd_solver": "randomized", "iterated_power": iterations}
        if iterations
        else {"svd_solver": "covariance_eigh"}
    )
    pca = PCA(k, copy=False, random_state=0, **options)
    scores = pca.fit_transform(x)
    output(out, *scores.shape, 32768, scores.dtype)[:] = scores
    return pca.explained_variance_


if __name__ == "__main__":
    name, source, out, *numbers = sys.argv[1:]
    print(json.dumps(globals()[name](source, out, *map(int, numbers)).tolist()))
