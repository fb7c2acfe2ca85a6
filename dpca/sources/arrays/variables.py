"""Which arrays of a group hold the features."""

from collections.abc import Iterable, Mapping, Sequence

from dpca.errors import InputError, listed
from dpca.sources.arrays.stored import Stored
from dpca.sources.features import VARIABLE, Expected
from dpca.sources.names import find_names


def choose_variables(
    arrays: Mapping[str, Stored],
    coordinates: Iterable[str],
    asked: str | None,
    expected: Expected | None,
    label: str,
) -> list[str]:
    if "" in arrays:
        return [""]
    if asked is not None:
        words = [asked] if asked in arrays else [word.strip() for word in asked.split(",")]
        return find_names(words, list(arrays), "`variable`", label)
    grid = expected and expected.all_features
    if grid and VARIABLE in (grid.dims or ()) and VARIABLE not in arrays:
        return find_names(grid.labels().get(VARIABLE, ()), list(arrays), "The model", label)
    helpers = {*coordinates, *(n for n in arrays if n.endswith(("_bnds", "_bounds")))}
    for array in arrays.values():
        for key in ("coordinates", "bounds", "climatology"):
            helpers.update(str(array.attributes.get(key, "")).split())
    numeric = [n for n, a in arrays.items() if n not in helpers and a.dtype.kind in "biuf"]
    if len(candidates := [name for name in numeric if len(arrays[name].shape) > 1]) == 1:
        return candidates

    def described(names: Iterable[str]) -> str:
        odd = {n: f" of {a.dtype}" for n, a in arrays.items() if a.dtype.kind == "V"}
        return listed([f"{name} {arrays[name].shape}{odd.get(name, '')}" for name in names], 20)

    if candidates:
        raise InputError(
            f"{label} has several arrays: {described(candidates)}. Choose one with `variable`."
        )
    raise InputError(
        f"{label} has no numeric array of two or more dimensions. It has: "
        f"{described(arrays) or 'no arrays'}. Name the array with `variable`."
    )


def neighbours(paths: Iterable[str], chosen: Sequence[str]) -> dict[str, str]:
    """By name, the paths of the other arrays in the same group."""
    folder = chosen[0].rpartition("/")[0]
    beside = (path for path in paths if path not in chosen and path.rpartition("/")[0] == folder)
    return {path.rpartition("/")[2]: path for path in beside}
