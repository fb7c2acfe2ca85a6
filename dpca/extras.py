"""Parts of dpca that are imported only when they are used, and may need an extra."""

from functools import cache
from pkgutil import resolve_name
from typing import Any

from dpca.errors import InputError

_EXTRAS = {
    "delta": ("Delta tables", "delta"),
    "iceberg": ("Iceberg tables", "iceberg"),
    "anndata": ("AnnData files", "hdf5"),
    "hdf5": ("NetCDF-4, HDF5 and .h5ad files", "hdf5"),
    "onnx": ("ONNX files", "export"),
    "faiss": ("FAISS files", "export"),
}


@cache
def imported(name: str) -> Any:
    """`module:object` within dpca. Its libraries can take longer to load than a job to run."""
    try:
        return resolve_name(f"dpca.{name}")
    except ModuleNotFoundError as error:
        if (word := next((word for word in _EXTRAS if word in name), None)) is None:
            raise
        raise InputError(
            f"{_EXTRAS[word][0]} need {error.name}, which is not installed. Install dpca with its "
            f"extra: pip install '.[{_EXTRAS[word][1]}]'."
        ) from None
