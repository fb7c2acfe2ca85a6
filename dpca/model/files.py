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
from dpca.model.model import Model

FORMAT = 3
_MOST_BYTES = 2**35
_LONGEST_NAME = 2**24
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
"""These are the arrays, by their kind of value and their dimensions. One letter has one size."""
_DEFAULTS = dict.fromkeys(["feature_names", "feature_dims", "feature_coords"]) | {
    field.name: field.default for field in fields(Model) if field.default is not MISSING
}
"""A file may lack these fields."""
_TUPLES = ("feature_shape", "feature_names", "feature_dims")
_JSON_OBJECTS = (
    "settings",
    "recall",
    "feature_coords",
    "feature_attributes",
    "feature_units",
    "feature_corners",
)


def to_bytes(model: Model) -> bytes:
    """Give the contents of the model's file, having checked that they open again."""
    arrays = {name: value for name, value in model.__getstate__().items() if value is not None}
    names = model.feature_names or ()
    if any(name.endswith("\0") for name in names):
        arrays["name_lengths"] = list(map(len, names))  # NumPy trims NULs
    file = io.BytesIO()
    np.savez(file, allow_pickle=False, kind="model", format=FORMAT, **arrays)
    data = file.getvalue()
    if from_bytes(data, "The new model").id != model.id:
        raise InputError("The model does not survive being stored. Give its features plain names.")
    return data


def read(file: Location) -> Model:
    """Read the model in `file`."""
    is_zip = file.read(0, 2) == b"PK"  # so that a terabyte named by mistake is not read
    data = file.read() if is_zip else None
    return from_bytes(data or b"", file)


def from_bytes(data: bytes, label: object) -> Model:
    """Open and check the contents of a model's file. Messages call the file `label`."""
    try:
        with npy_header_lock, np.load(io.BytesIO(data), allow_pickle=False) as stored:
            if sum(member.file_size for member in stored.zip.infolist()) > _MOST_BYTES:
                raise MemoryError
            version = int(stored["format"])
            if version <= FORMAT:
                return _model_from(_upgraded(dict(stored)))
    except (*NPZ_ERRORS, MemoryError) as error:
        cause = f": its {error} is wrong" if isinstance(error, _Unsound) else ""
        raise InputError(
            f"{label} is not a dpca model, or is damaged{cause}. Restore it or fit again."
        ) from None
    raise from_the_future(label, version)


def _upgraded(stored: dict[str, Array]) -> dict[str, Array]:
    """Add what the files of earlier formats lack, where no default will do."""
    stored.setdefault("feature_mean", stored["mean"])  # format 1 always centred
    if "name_lengths" not in stored and "feature_names" in stored and "levels" in stored:
        # Format 2 has no lengths. But it has the levels in full, and those are the last features.
        levels = _level_names(json.loads(stored["levels"].item()))
        names = stored["feature_names"].tolist()
        numbers = names[: len(names) - len(levels)]
        stored["name_lengths"] = np.array([len(name) for name in [*numbers, *levels]])
    return stored


def _level_names(categories: Mapping[str, Any]) -> list[str]:
    return [f"{column}={level}" for column in categories for level in categories[column]]


def _model_from(stored: Mapping[str, Array]) -> Model:
    _check_arrays(stored)
    values = {field.name: _value_of(field.name, stored) for field in fields(Model)}
    if values["feature_names"] and "name_lengths" in stored:
        values["feature_names"] = _untrimmed(values["feature_names"], stored["name_lengths"])
    model = Model(**values)
    _check_model(model)
    return model


def _value_of(name: str, stored: Mapping[str, Array]) -> Any:
    if name in _DEFAULTS and name not in stored:
        return _DEFAULTS[name]
    array = stored[name]
    if name in _TUPLES:
        return tuple(array.tolist())
    return array if array.ndim else array.item()


def _untrimmed(names: tuple[str, ...], lengths: Array) -> tuple[str, ...]:
    """Put back the NUL characters that NumPy trims off the end of a text."""
    _require(lengths.max() < _LONGEST_NAME, "feature_names")
    pairs = zip(names, lengths.tolist(), strict=True)
    return tuple(name.ljust(length, "\0") for name, length in pairs)


class _Unsound(ValueError):
    """A part of a model's file is wrong. The message is the name of that part."""


def _require(is_sound: object, name: str) -> None:
    if not is_sound:
        raise _Unsound(name)


def _check_arrays(stored: Mapping[str, Array]) -> None:
    """Check each array's kind and shape against `_ARRAYS`."""
    sizes: dict[str, int] = {}
    for (kinds, dims), names in _ARRAYS.items():
        for name in names.split():
            if name in _DEFAULTS and name not in stored:
                continue
            array = stored[name]
            _require(array.dtype.kind in kinds and array.ndim == len(dims), name)
            for dim, size in zip(dims, array.shape, strict=True):
                _require(sizes.setdefault(dim, size) == size, name)
            if kinds == "f" and name != "scale":  # a feature of no weight has an infinite scale
                _require(np.isfinite(array).all(), name)


def _check_model(model: Model) -> None:
    """Check that the fields agree with each other."""
    d = model.n_features
    _require(model.n_components and math.prod(model.feature_shape) == d, "shape")
    _require(np.all(model.scale > 0), "scale")
    _require(np.all(model.explained_variance >= 0) and np.all(model.score_scale > 0), "variance")
    _require(model.total_variance > 0 and model.n_samples > model.ddof >= 0, "count or variance")
    _require(np.allclose(np.vecdot(model.components, model.components), 1), "components")
    _require((model.effective_samples or np.inf) > model.ddof, "effective_samples")
    _require(model.int8_scale > 0, "int8_scale")
    _require(model.missing in ("error", "drop", "mean"), "missing")
    _require(model.dtype in (None, "float64", "float32", "float16", "int8"), "dtype")
    np.dtype(model.source_dtype)  # this raises if it is no type
    for name in _JSON_OBJECTS:
        _require(isinstance(json.loads(getattr(model, name) or "{}"), dict), name)

    schema = model.schema
    last_names = list(model.feature_names or ())[len(schema.inputs) :]
    _require(_level_names(model.categories) == last_names, "levels")
    if model.mask is not None:
        _require(np.sum(model.mask) == len(schema.inputs), "mask")
        _require(len(model.mask) == len(schema.all_inputs), "mask")
    _require(np.all((schema.profiled >= 0) & (schema.profiled < d)), "profile_features")
    if model.profile_rows:
        measures = len(schema.profiled) + model.n_components + 2
        _require(np.shape(model.profile_cuts) == (measures, 32), "drift profile")
        _require(np.shape(model.profile_below) == (measures, 64), "drift profile")
    limits = (model.t2_limit, model.spe_limit)
    _require(limits == (None, None) or all(limit and limit > 0 for limit in limits), "limit")


def refuse_published(file: Location) -> None:
    """Refuse to write into a version of a DEST."""
    if (file.parent / "run.json").entry() is not None:
        raise InputError(f"{file} is inside a published version. Save the model elsewhere.")


def replaceable_model(file: Location) -> Model | None:
    """Give the model at `file`, if any. Anything else there is an error: nothing is overwritten."""
    refuse_published(file)
    if file.entry() is None:
        return None
    try:
        return read(file)
    except InputError:
        raise InputError(
            f"{file} exists and is not a dpca model. Choose another file name."
        ) from None


def save(model: Model, file: Location) -> str | None:
    """Write the model's file. If another model was there, give the name under which it is kept."""
    earlier = replaceable_model(file)
    is_another = earlier is not None and earlier.id != model.id
    return write(file, to_bytes(model), ".npz", keep_old=is_another)


def write(file: Location, data: bytes, suffix: str, *, keep_old: bool) -> str | None:
    """Write `file`. With `keep_old`, first copy it to a numbered name, and give that name."""
    backup = None
    if keep_old:
        stem = file.name.removesuffix(suffix)
        backups = (file.parent / f"{stem}.v{number}{suffix}" for number in itertools.count(1))
        backup = next(backup for backup in backups if backup.entry() is None)
        backup.write(file.read() or b"", durable=True)
    file.write(data, durable=True)
    return None if backup is None else str(backup)
