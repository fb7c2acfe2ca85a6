"""Which arrays of a file or a group hold the features, and which lie beside them."""

from __future__ import annotations

from collections.abc import Iterable, Mapping, Sequence
from posixpath import basename, dirname, join

from dpca.errors import InputError, listed
from dpca.settings import ReadSettings
from dpca.sources.arrays.stored import StoredArray, Unreadable
from dpca.sources.features import VARIABLE, ExpectedSchema, Features
from dpca.sources.names import find_names

Arrays = Mapping[str, StoredArray]


def choose_variables(
    arrays: Arrays,
    coordinates: Iterable[str],
    settings: ReadSettings,
    expected: ExpectedSchema | None,
    label: str,
) -> list[str]:
    """Give the paths of the arrays that hold the features. Where that is not plain, ask."""
    grid = expected.all_features if expected else None
    if "" in arrays:
        chosen = [""]
    elif settings.variable is not None:
        words = [word.strip().lstrip("/") for word in settings.variable.split(",")]
        chosen = find_names(words, list(arrays), "`variable`", label)
    elif grid and VARIABLE in (grid.dims or ()) and VARIABLE not in arrays:
        chosen = find_names(grid.labels().get(VARIABLE, ()), list(arrays), "The model", label)
    else:
        mask = getattr(settings, "mask", None)
        helpers = [*coordinates, mask] if isinstance(mask, str) else list(coordinates)
        chosen = [_only_matrix(arrays, helpers, grid, label)]
    for array in map(arrays.__getitem__, chosen):
        if isinstance(array, Unreadable):
            raise array.error
    return chosen


def _only_matrix(arrays: Arrays, helpers: Sequence[str], grid: Features | None, label: str) -> str:
    """Find the one array that could be the data. One that cannot be read counts too."""
    named = list(helpers)
    for array in arrays.values():
        for key in ("coordinates", "bounds", "climatology"):
            named += str(array.attributes.get(key, "")).split()
    helping = {basename(name).casefold() for name in named}
    candidates: dict[int, str] = {}  # links give one array several paths
    for path, array in arrays.items():
        is_helper = basename(path).casefold() in helping or path.endswith(("_bnds", "_bounds"))
        is_text = array.dtype.kind in "SUTOMm" and not array.is_pickled
        is_one_row = grid is not None and grid.dims is not None and array.dims == grid.dims
        if len(array.shape) > 1 and not (is_helper or is_text or is_one_row):
            candidates.setdefault(id(array), path)
    paths = list(candidates.values())
    if len(paths) == 1:
        return paths[0]
    if paths:
        raise InputError(
            f"{label} has several arrays: {_described(arrays, paths)}. Choose one with `variable`."
        )
    raise InputError(
        f"{label} has no numeric array of two or more dimensions. It has: "
        f"{_described(arrays, list(arrays)) or 'no arrays'}. Name the array with `variable`."
    )


def _described(arrays: Arrays, paths: Sequence[str]) -> str:
    words = []
    for path in paths:
        array = arrays[path]
        if isinstance(array, Unreadable):
            words.append(f"{path} (which dpca cannot read)")
        elif array.dtype.kind == "V":
            words.append(f"{path} {array.shape} of {array.dtype}")
        else:
            words.append(f"{path} {array.shape}")
    return listed(words, 20)


def neighbours(arrays: Arrays, chosen: Sequence[str]) -> dict[str, str]:
    """Give, by name, the paths of the other arrays in the group, and of inherited coordinates."""
    group = dirname(chosen[0])
    found = {basename(path): path for path in arrays if dirname(path) == group}
    array = arrays[chosen[0]]
    coordinates = [*(array.dims or ()), *str(array.attributes.get("coordinates", "")).split()]
    while group:
        group = dirname(group)
        for name in map(basename, coordinates):
            if join(group, name) in arrays:
                found.setdefault(name, join(group, name))
    return {name: path for name, path in found.items() if path not in chosen}
