"""A job with a peer: science_peers.py PEER SOURCE OUT COMPONENTS. Prints the variances as JSON."""

import json
import os
import sys

import numpy as np


def with_scanpy(source, k, *, on_dask=False):
    import anndata as ad
    import scanpy as sc

    if on_dask:
        import h5py

        file = h5py.File(source)
        adata = ad.AnnData(**{name: ad.io.read_elem(file[name]) for name in ("obs", "var")})
        adata.X = ad.experimental.read_elem_lazy(file["X"], chunks=(20_000, adata.n_vars))
    else:
        adata = sc.read_h5ad(source)
    sc.pp.normalize_total(adata, target_sum=1e4)
    sc.pp.log1p(adata)
    sc.pp.pca(adata, k)
    return adata.uns["pca"]["variance"], np.asarray(adata.obsm["X_pca"])


def with_sklearn(source, k):
    """Fit with ARPACK, its only solver that centres wide sparse rows.

    This tolerance reaches 1e-4.
    """
    from scipy.sparse import load_npz
    from sklearn.decomposition import PCA

    pca = PCA(k, svd_solver="arpack", tol=0.03)
    scores = pca.fit_transform(load_npz(source))
    return pca.explained_variance_, scores


def with_xeofs(source, k):
    """Read once, but in Dask chunks: as one array it takes over six times its size."""
    import xarray as xr
    import xeofs

    sst = xr.open_mfdataset(f"{source}/*.nc").sst.load().chunk(time=1460)
    eof = xeofs.single.EOF(k, use_coslat=True, random_state=0).fit(sst, "time")
    return eof.explained_variance().to_numpy(), eof.scores().to_numpy()


def main(peer, source, out, k):
    if peer.startswith("scanpy"):
        variances, scores = with_scanpy(source, int(k), on_dask="Dask" in peer)
    else:
        variances, scores = (with_xeofs if peer == "xeofs" else with_sklearn)(source, int(k))
    os.makedirs(out)
    np.save(f"{out}/scores.npy", scores)
    print(json.dumps(variances.tolist()))


if __name__ == "__main__":
    main(*sys.argv[1:])
