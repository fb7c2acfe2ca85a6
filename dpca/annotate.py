"""Handing results to an AnnData, where scanpy would have put its own."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from dpca.errors import InputError, listed
from dpca.linalg import Array
from dpca.model import Projection, quantize
from dpca.sources.features import check_order
from dpca.sources.labels import made_unique


def annotate(adata: Any, frame: Any, model: Projection, label: str) -> None:
    cells = _places(frame.get("obs"), len(frame), adata.obs_names, label)
    scores = frame.iloc[:, -model.n_components :].to_numpy()[cells]
    loadings = np.zeros((adata.n_vars, model.n_components))
    if names := model.all_inputs.names:  # those that the AnnData has dropped have no row
        if (genes := made_unique(list(adata.var_names))) != list(adata.var_names):
            check_order(genes, names, "The AnnData")
        if (places := pd.Index(model.inputs.names).get_indexer(genes)).max(initial=-1) < 0:
            raise InputError(f"The AnnData has none of the genes {listed(names)}. Name them so.")
        loadings[places >= 0] = model.components.T[places[places >= 0]]
    elif len(model.all_inputs) == adata.n_vars:
        loadings = model.over_all_inputs(model.components[:, : len(model.inputs)], 0).T
    adata.obsm["X_pca"] = quantize.unrounded(scores, scores.dtype, model)
    if loadings.any():
        adata.varm["PCs"] = loadings
    else:  # it was not fitted on the genes
        adata.varm.pop("PCs", None)
    adata.uns["pca"] = {
        # The genes that were not used have loadings of zero, so scanpy need not mask them.
        "params": {"zero_center": model.center, "use_highly_variable": False},
        "variance": model.explained_variance.copy(),
        "variance_ratio": model.explained_variance_ratio.copy(),
    }


def _places(names: Any, count: int, wanted: Any, label: str) -> Array:
    if names is None and count == len(wanted):
        return np.arange(count)
    if names is None or not names.is_unique:
        raise InputError(
            f"The {count:,} rows of {label} have no unique names to match with the AnnData's "
            'cells. If they are in the same order, set obsm["X_pca"] = result.scores.compute().'
        )
    if (places := pd.Index(names).get_indexer(wanted)).min(initial=0) < 0:
        raise InputError(
            f"{label} has no scores for the cells {listed(list(wanted[places < 0]))}. Give an "
            "AnnData of the cells that were reduced."
        )
    return np.asarray(places)
