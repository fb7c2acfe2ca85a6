"""Handing results to an AnnData, where scanpy would have put its own."""

from __future__ import annotations

from typing import Any

import numpy as np
import pandas as pd

from dpca.errors import InputError, listed
from dpca.linalg import Array
from dpca.model import Model, quantize
from dpca.sources.features import check_order
from dpca.sources.labels import made_unique


def annotate(adata: Any, frame: Any, model: Model, label: str) -> None:
    """Put the scores in `frame`, and the `model`, into `adata`. Messages call them `label`."""
    cells = _rows_of_cells(frame.get("obs"), len(frame), adata.obs_names, label)
    scores = frame.iloc[:, -model.n_components :].to_numpy()[cells]
    loadings = np.zeros((adata.n_vars, model.n_components))
    if names := model.schema.all_inputs.names:  # those that the AnnData has dropped have no row
        genes = made_unique(list(adata.var_names))
        if genes != list(adata.var_names):
            check_order(genes, names, "The AnnData")
        positions = pd.Index(model.schema.inputs.names).get_indexer(genes)
        is_fitted = positions >= 0
        if not is_fitted.any():
            raise InputError(f"The AnnData has none of the genes {listed(names)}. Name them so.")
        loadings[is_fitted] = model.components.T[positions[is_fitted]]
    elif len(model.schema.all_inputs) == adata.n_vars:
        of_genes = model.components[:, : len(model.schema.inputs)]
        loadings = model.schema.over_all_inputs(of_genes, 0).T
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


def _rows_of_cells(names: Any, count: int, wanted: Any, label: str) -> Array:
    """Give the row of each `wanted` cell among `count` rows, by their `names` if they have any."""
    if names is None and count == len(wanted):
        return np.arange(count)
    if names is None or not names.is_unique:
        raise InputError(
            f"The {count:,} rows of {label} have no unique names to match with the AnnData's "
            'cells. If they are in the same order, set obsm["X_pca"] = result.scores.compute().'
        )
    positions = pd.Index(names).get_indexer(wanted)
    if np.any(positions < 0):
        raise InputError(
            f"{label} has no scores for the cells {listed(list(wanted[positions < 0]))}. Give an "
            "AnnData of the cells that were reduced."
        )
    return np.asarray(positions)
