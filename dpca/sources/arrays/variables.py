"""Which array of a group holds the features."""

from collections.abc import Iterable, Mapping

from dpca.errors import InputError, listed
from dpca.sources.arrays.stored import Stored
from dpca.sources.features import Expected
from dpca.sources.names import find_names


def choose_variable(
    arrays: Mapping[str, Stored],
    coordinates: Iterable[str],
    asked: str | None,
    expected: Expected | None,
    label: str,
) -> str:
    sparse = [name.removesuffix("/indptr") for name in arrays if name.endswith("/indptr")]
    if asked is not None:
        candidates = find_names([asked], [*arrays, *sparse], "--variable", label)
    else:
        helpers = {*coordinates, *(n for n in arrays if n.endswith(("_bnds", "_bounds")))}
        for array in arrays.values():
            for key in ("coordinates", "bounds"):
                helpers.update(str(array.attributes.get(key, "")).split())
        numeric = [n for n, a in arrays.items() if n not in helpers and a.dtype.kind in "biuf"]
        candidates = [name for name in numeric if len(arrays[name].shape) > 1]
        # A DEST goes on with the array that it was made from.
        if not (expected and expected.carried is not None and len(candidates) == 1):
            is_anndata = {"obs", "var"} <= {name.partition("/")[0] for name in arrays}
            candidates = ["X"] if is_anndata else candidates + sparse
    if len(candidates) == 1 and candidates[0] in arrays:
        return candidates[0]

    def described(names: Iterable[str]) -> str:
        return listed([f"{n} {arrays[n].shape if n in arrays else '(sparse)'}" for n in names], 20)

    if len(candidates) == 1:
        state = "is a sparse matrix, which dpca cannot read" if candidates[0] in sparse else None
        dense = described(name for name, array in arrays.items() if len(array.shape) > 1)
        raise InputError(
            f"{candidates[0]} of {label} {state or 'is absent'}. Store it as a dense array"
            + (f", or choose one with --variable: {dense}." if dense else ".")
        )
    if candidates:
        raise InputError(
            f"{label} has several arrays: {described(candidates)}. Choose one with --variable."
        )
    raise InputError(
        f"{label} has no numeric array of two or more dimensions. It has: "
        f"{described(arrays) or 'no arrays'}. Name the array with --variable."
    )
