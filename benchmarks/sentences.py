"""Real embeddings: sentences from the docstrings of the installed libraries, through public models.

sentences.py makes them, once. It needs tokenizers, safetensors and huggingface_hub, and downloads
the models. Both are small BERTs, which NumPy runs.
"""

import os
import re
import sysconfig
import warnings
from itertools import groupby
from pathlib import Path

import numpy as np
from workloads import DATA

MODELS = {
    "sentence-transformers/all-MiniLM-L6-v2": (62_000, ""),
    "intfloat/e5-small-v2": (22_000, "query: "),
}
"""Each model gets so many sentences, and expects this text before them."""
HEADS = 12


def sentences(folder):
    found = set()
    warnings.simplefilter("ignore")
    for file in Path(folder).rglob("*.py"):
        texts = re.findall(r'(?s)"""(.*?)"""', file.read_text(errors="replace"))
        for sentence in re.findall(
            r"[A-Z][a-z]*(?: [\w',-]+){6,18}\.", " ".join(" ".join(texts).split())
        ):
            found.add(sentence)
    return np.random.default_rng(0).permutation(sorted(found)).tolist()


def bert(weights, ids):
    """Give the mean of the last layer, for sentences of one length."""

    def linear(x, name):
        return x @ weights[f"{name}.weight"].T + weights[f"{name}.bias"]

    def normed(x, name):
        x = x - x.mean(axis=1, keepdims=True)
        x /= np.sqrt(np.vecdot(x, x)[:, None] / x.shape[1] + 1e-12)
        return x * weights[f"{name}.LayerNorm.weight"] + weights[f"{name}.LayerNorm.bias"]

    def table(name):
        return weights[f"embeddings.{name}_embeddings.weight"]

    x = table("word")[ids] + table("position")[: ids.shape[1]] + table("token_type")[0]
    x = normed(x.reshape(ids.size, -1), "embeddings")
    for layer in range(sum(name.endswith("query.bias") for name in weights)):
        at = f"encoder.layer.{layer}"
        q, k, v = (
            linear(x, f"{at}.attention.self.{name}").reshape(*ids.shape, HEADS, -1).swapaxes(1, 2)
            for name in ("query", "key", "value")
        )
        scores = q @ k.swapaxes(2, 3) / q.shape[-1] ** 0.5
        scores = np.exp(scores - scores.max(axis=3, keepdims=True))
        mixed = (scores / scores.sum(axis=3, keepdims=True) @ v).swapaxes(1, 2).reshape(x.shape)
        x = normed(x + linear(mixed, f"{at}.attention.output.dense"), f"{at}.attention.output")
        inner = linear(x, f"{at}.intermediate.dense")
        inner *= (1 + np.tanh(inner * (0.7978846 + 0.0356774 * inner * inner))) / 2
        x = normed(x + linear(inner, f"{at}.output.dense"), f"{at}.output")
    return x.reshape(*ids.shape, -1).mean(axis=1)


def embeddings(model):
    """Give a model's embeddings of the sentences, of unit length and in random order."""
    if (file := DATA / f"{model.partition('/')[2]}.npy").exists():
        return np.load(file)
    os.environ["HF_HUB_DISABLE_TELEMETRY"] = "1"
    from huggingface_hub import hf_hub_download
    from safetensors.numpy import load_file
    from tokenizers import Tokenizer

    count, prefix = MODELS[model]
    weights = load_file(hf_hub_download(model, "model.safetensors"))
    tokenizer = Tokenizer.from_file(hf_hub_download(model, "tokenizer.json"))
    tokenizer.no_padding()
    texts = sentences(os.environ.get("DPCA_BENCHMARK_TEXT", sysconfig.get_path("purelib")))[:count]
    tokens = sorted(
        (each.ids for each in tokenizer.encode_batch([prefix + t for t in texts])), key=len
    )
    batches = (np.array(list(group)) for _, group in groupby(tokens, len))
    x = np.vstack(
        [bert(weights, ids[at : at + 32]) for ids in batches for at in range(0, len(ids), 32)]
    )
    x = np.random.default_rng(0).permutation(x / np.linalg.norm(x, axis=1)[:, None])
    np.save(file, x)
    return x


if __name__ == "__main__":
    for model in MODELS:
        print(model, embeddings(model).shape, flush=True)
