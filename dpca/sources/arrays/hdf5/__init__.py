"""HDF5 files, NetCDF-4 and single cells among them.

h5py, h5netcdf and anndata say what a file means. Only plain numbers are fetched here, since h5py
has one lock for all threads.
"""

from __future__ import annotations

from dpca.extras import needs_extra
from dpca.fs import Location
from dpca.sources.arrays.cells import is_anndata, tenx_genomes, tenx_matrix
from dpca.sources.arrays.hdf5.datasets import File
from dpca.sources.arrays.hdf5.netcdf4 import is_netcdf, variables_in
from dpca.sources.arrays.hdf5.plain import datasets_in
from dpca.sources.arrays.stored import StoredArray, Wanted


def arrays_in(wanted: Wanted, location: Location) -> dict[str, StoredArray]:
    """List the arrays of a file, by their paths in it."""
    file = File.at(location)
    with file.opened() as root:
        if is_netcdf(root):
            return variables_in(file, root, wanted.absent_chunks)
        arrays = datasets_in(file, root, wanted.absent_chunks)
        if is_anndata(root.attrs, arrays):
            with needs_extra("hdf5", "AnnData files"):
                from dpca.sources.arrays.anndata import stored_cells
            return dict(stored_cells(root, arrays, wanted, str(location)))
    if genomes := tenx_genomes(arrays):
        return tenx_matrix(arrays, genomes, wanted.variable, str(location))
    return arrays
