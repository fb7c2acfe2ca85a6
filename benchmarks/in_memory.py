"""One contender on an array in memory: in_memory.py CONTENDER DOOR FILE COMPONENTS.

Prints the best seconds of each step, and the variances, as JSON.
"""

import json
import sys
import time

import numpy as np
from peers import estimator

PATIENCE_SECONDS = 1.5
BATCH_ROWS = 500
BATCHES = 100


def best(step, calls=1):
    """Time the best of at least two runs, unless the first is long."""
    times = []
    while sum(times) < PATIENCE_SECONDS or (len(times) < 2 and times[0] < 4):
        began = time.perf_counter()
        for _ in range(calls):
            step()
        times.append(time.perf_counter() - began)
    return min(times) / calls


def main(contender, door, x, k):
    def new():
        if contender == "dpca":
            import dpca

            return dpca.PCA(k)
        if contender == "IncrementalPCA":
            from sklearn.decomposition import IncrementalPCA

            return IncrementalPCA(k)
        return estimator(contender, k, x.shape)

    def in_batches():
        pca = new()
        for batch in np.split(x[: BATCHES * BATCH_ROWS], BATCHES):
            pca.partial_fit(batch)
        return pca.transform(x[:1])

    if door == "partial_fit":
        return {"partial_fit": best(in_batches)}, []
    pca = new()
    if door == "one row":
        transform = (pca.fit(x).model_ if contender == "dpca" else pca.fit(x)).transform
        return {"one row": best(lambda row=x[:1]: transform(row), 1000)}, []
    seconds = {"PCA.fit": best(lambda: pca.fit(x)), "PCA.transform": best(lambda: pca.transform(x))}
    return seconds, pca.explained_variance_.tolist()


if __name__ == "__main__":
    name, door, file, components = sys.argv[1:]
    print(json.dumps(main(name, door, np.load(file), int(components))))
