"""A model as an .npz file that NumPy alone opens."""

from __future__ import annotations

import io
import itertools
import json
import math
from collections.abc import Mapping
from dataclasses import MISSING, fields
from typing import Any

import numpy as np

from dpca.errors import InputError
from dpca.fs import Location
from dpca.fs.packing import NPZ_ERRORS, from_the_future, npy_header_lock
from dpca.linalg import Array
from dpca.model.projection import Projection

FORMAT = 3
_MOST_BYTES = 2**35
_LONGEST_NAME = 2**24
# The kind of each array's values, and its dimensions: d features, k components, m drift measures.
_ARRAYS = {
    ("f", "d"): "mean mean_residual scale feature_mean feature_variance feature_missing",
    ("f", "kd"): "components",
    ("f", "k"): "explained_variance explained_variance_ratio",
    ("f", "s"): "spectrum",
    ("b", "d"): "constant empty",
    ("f", ""): "total_variance effective_samples t2_limit spe_limit int8_scale normalize_total",
    ("iu", ""): "n_samples ddof profile_rows id_version",
    ("b", ""): "standardize whiten log1p center cosine",
    ("U", ""): "solver solver_reason precision feature_coords feature_attributes settings "
    "missing levels dtype source_dtype recall unmasked feature_units feature_corners",
    ("iu", "g"): "feature_shape",
    ("iu", "p"): "profile_features",
    ("b", "a"): "mask",
    ("U", "d"): "feature_names",
    ("U", "g"): "feature_dims",
}
_OPTIONAL = dict.fromkeys(["feature_names", "feature_dims", "feature_coords"]) | {
    field.name: field.default for field in fields(Projection) if field.default is not MISSING
}
_TUPLES = ("feature_shape", "feature_names", "feature_dims")


def to_bytes(model: Projection) -> bytes:
    file = io.BytesIO()
    arrays = {f.name: value for f in fields(model) if (value := getattr(model, f.name)) is not None}
    if any(name.endswith("\0") for name in model.feature_names or ()):
        arrays["name_lengths"] = list(map(len, model.feature_names or ()))  # NumPy trims NULs
    np.savez(file, allow_pickle=False, kind="model", format=FORMAT, **arrays)
    data = file.getvalue()
    # Nothing is stored that would not open again.
    if from_bytes(data, "The new model").id != model.id:
        raise InputError("The model does not survive being stored. Give its features plain names.")
    return data


def read(file: Location) -> Projection:
    is_zip = file.read(0, 2) == b"PK"  # so that a terabyte named by mistake is not read
    return from_bytes((is_zip and file.read()) or b"", file)


def from_bytes(data: bytes, file: object) -> Projection:
    try:
        with npy_header_lock, np.load(io.BytesIO(data), allow_pickle=False) as stored:
            if sum(member.file_size for member in stored.zip.infolist()) > _MOST_BYTES:
                raise MemoryError
            if (version := int(stored["format"])) <= FORMAT:
                return _validated(dict(stored))
    except (*NPZ_ERRORS, MemoryError) as error:
        cause = f": its {error} is wrong" if isinstance(error, _Unsound) else ""
        raise InputError(
            f"{file} is not a dpca model, or is damaged{cause}. Restore it or fit again."
        ) from None
    raise from_the_future(file, version)


class _Unsound(ValueError):
    """Names the array."""


def _require(is_sound: object, name: str) -> None:
    if not is_sound:
        raise _Unsound(name)


def _validated(stored: Mapping[str, Array]) -> Projection:
    sizes: dict[str, int] = {}
    stored = {"feature_mean": stored["mean"], **stored}
    for (kinds, dims), names in _ARRAYS.items():
        for name in (name for name in names.split() if name in stored or name not in _OPTIONAL):
            array = stored[name]
            shape = tuple(map(sizes.setdefault, dims, array.shape))
            _require(
                array.dtype.kind in kinds and (array.ndim, array.shape) == (len(dims), shape), name
            )
            _require(kinds != "f" or name == "scale" or np.isfinite(array).all(), name)
    found = {field.name: _restored(field.name, stored) for field in fields(Projection)}
    if found["feature_names"]:
        found["feature_names"] = _untrimmed(found["feature_names"], stored)
    model = Projection(**found)
    measures = len(model.profiled) + sizes["k"] + 2
    _require(sizes["k"] and math.prod(model.feature_shape) == sizes["d"], "shape")
    _require(np.all(model.scale > 0), "scale")
    _require(np.all(model.explained_variance >= 0) and np.all(model.score_scale > 0), "variance")
    _require(model.total_variance > 0 and model.n_samples > model.ddof >= 0, "count or variance")
    _require(np.allclose(np.vecdot(model.components, model.components), 1), "components")
    shapes = (np.shape(model.profile_cuts), np.shape(model.profile_below))
    _require(not model.profile_rows or shapes == ((measures, 32), (measures, 64)), "drift profile")
    limits = model.t2_limit, model.spe_limit
    _require(limits == (None, None) or all(limit and limit > 0 for limit in limits), "limit")
    _require((model.effective_samples or np.inf) > model.ddof, "effective_samples")
    levels = [f"{column}={level}" for column, each in model.categories.items() for level in each]
    _require(levels == list(model.feature_names or ())[len(model.inputs) :], "levels")
    _require(np.all((model.profiled >= 0) & (model.profiled < sizes["d"])), "profile_features")
    is_masked = model.mask is not None
    _require(
        not is_masked
        or (np.sum(found["mask"]), sizes["a"]) == (len(model.inputs), len(model.all_inputs)),
        "mask",
    )
    _require(model.int8_scale > 0, "int8_scale")
    _require(model.missing in ("error", "drop", "mean"), "missing")
    _require(model.dtype in (None, "float64", "float32", "float16", "int8"), "dtype")
    np.dtype(model.source_dtype)  # this raises if it is no type
    described = ("feature_coords", "feature_attributes", "feature_units", "feature_corners")
    for name in ("settings", "recall", *described):
        _require(isinstance(json.loads(getattr(model, name) or "{}"), dict), name)
    return model


def _untrimmed(names: tuple[str, ...], stored: Mapping[str, Array]) -> tuple[str, ...]:
    """Put back the NUL characters that NumPy trims off the end of a text."""
    if "name_lengths" in stored:
        lengths = stored["name_lengths"].tolist()
    else:  # format 2 has the levels in full, and they are the last features
        categories = json.loads(stored["levels"].item() if "levels" in stored else "{}")
        levels = [f"{column}={level}" for column in categories for level in categories[column]]
        lengths = list(map(len, [*names[: len(names) - len(levels)], *levels]))
    _require(max(lengths) < _LONGEST_NAME, "feature_names")
    return tuple(name.ljust(length, "\0") for name, length in zip(names, lengths, strict=True))


def _restored(name: str, stored: Mapping[str, Array]) -> Any:
    if name in _OPTIONAL and name not in stored:
        return _OPTIONAL[name]
    value = stored[name]
    if name in _TUPLES:
        return tuple(value.tolist())
    return value if value.ndim else value.item()


def refuse_published(file: Location) -> None:
    if (file.parent / "run.json").entry() is not None:
        raise InputError(f"{file} is inside a published version. Save the model elsewhere.")


def replaceable_model(file: Location) -> Projection | None:
    """The model at `file`, if any. Anything else there is an error, for nothing is overwritten."""
    refuse_published(file)
    if file.entry() is None:
        return None
    try:
        return read(file)
    except InputError:
        raise InputError(
            f"{file} exists and is not a dpca model. Choose another file name."
        ) from None


def save(model: Projection, file: Location) -> str | None:
    earlier = replaceable_model(file)
    return write(
        file, to_bytes(model), ".npz", keeps=earlier is not None and earlier.id != model.id
    )


def write(file: Location, data: bytes, suffix: str, *, keeps: bool) -> str | None:
    """If it `keeps` what was there, that is under the name returned."""
    backup = None
    stem = file.name.removesuffix(suffix)
    if keeps:
        backups = (file.parent / f"{stem}.v{number}{suffix}" for number in itertools.count(1))
        backup = next(backup for backup in backups if backup.entry() is None)
        backup.write(file.read() or b"", durable=True)
    file.write(data, durable=True)
    return None if backup is None else str(backup)
