"""Accuracy on a spectrum that nobody designed: all-MiniLM-L6-v2 over Python's own manual.

Needs onnxruntime, tokenizers<1 and huggingface_hub, and downloads the model.
"""

import inspect
import os
from importlib import import_module
from pydoc_data.topics import topics

os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"

import measure
import numpy as np
import onnxruntime
import zarr
from huggingface_hub import hf_hub_download
from measure import heading, row
from sklearn.decomposition import PCA
from sklearn.neighbors import NearestNeighbors
from tokenizers import Tokenizer
from workloads import DATA

import dpca

MODEL = "Xenova/all-MiniLM-L6-v2"
MODULES = """argparse asyncio collections datetime decimal email functools io itertools logging os
pathlib re socket statistics typing unittest"""

onnxruntime.disable_telemetry_events()
pages = [*topics.values()]
pages += [
    inspect.getdoc(item) or ""
    for name in MODULES.split()
    for item in vars(import_module(name)).values()
]
texts = sorted({part for page in pages for part in page.split("\n\n") if len(part) > 60})
tokenizer = Tokenizer.from_file(hf_hub_download(MODEL, "tokenizer.json"))
network = onnxruntime.InferenceSession(hf_hub_download(MODEL, "onnx/model.onnx"))


def embedded(text):
    encoded = tokenizer.encode(text)
    ids = np.array([encoded.ids[: sum(encoded.attention_mask)]])
    inputs = {
        "input_ids": ids,
        "attention_mask": np.ones_like(ids),
        "token_type_ids": np.zeros_like(ids),
    }
    return network.run(None, inputs)[0][0]


tokens = [embedded(text) for text in texts]
x, store = np.vstack(tokens), DATA / "embeddings"
zarr.create_array(store, data=x, chunks=(16384, x.shape[1]), overwrite=True)
truth = np.linalg.svd(x - x.mean(axis=0, dtype=np.float64), compute_uv=False) ** 2 / (len(x) - 1)
heading(f"{len(x):,} token embeddings x {x.shape[1]}", "Kept", "Worst variance off by")
for flags in (["--components", 32], ["--threshold", 0.9], ["--threshold", 0.999]):
    run, done = measure.dpca(store, truth, *flags), measure.last_run()
    row(
        f"dpca {flags[0]} {flags[1]} ({done['precision']}, {done['passes']} passes)",
        done["scores"]["components"],
        f"{run.error:.0e}",
    )
row(
    "scikit-learn, in memory",
    32,
    f"{measure.worst_error(PCA(32).fit(x).explained_variance_, truth):.0e}",
)

sentences = np.array([each.mean(axis=0) for each in tokens])
sentences /= np.linalg.norm(sentences, axis=1, keepdims=True)
before = NearestNeighbors(n_neighbors=10).fit(sentences).kneighbors()[1]
heading(f"{len(texts):,} text embeddings: components", "Of the 10 nearest neighbours, kept")
for count in (32, 64, 128):
    after = (
        NearestNeighbors(n_neighbors=10)
        .fit(dpca.PCA(count).fit_transform(sentences))
        .kneighbors()[1]
    )
    row(
        count,
        f"{np.mean([len(set(a) & set(b)) for a, b in zip(before, after, strict=True)]) / 10:.0%}",
    )
measure.clear()
