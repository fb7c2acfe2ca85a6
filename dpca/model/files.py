"""A model as an .npz file that NumPy alone opens."""

from __future__ import annotations

import io
import itertools
import zipfile
from collections.abc import Mapping
from dataclasses import fields
from typing import Any

import numpy as np

from dpca.errors import InputError
from dpca.linalg import Array
from dpca.model.fitted import Model
from dpca.storage import Location

FORMAT = 2
NPZ_ERRORS = (ValueError, KeyError, TypeError, OSError, EOFError, RuntimeError, zipfile.BadZipFile)
"""What NumPy raises for a file that is damaged, or is something else."""
_OPTIONAL = ("feature_names", "feature_dims", "feature_coords", "feature_attributes")
_TUPLES = ("feature_shape", "feature_names", "feature_dims")


def to_bytes(model: Model) -> bytes:
    file = io.BytesIO()
    arrays = {f.name: value for f in fields(model) if (value := getattr(model, f.name)) is not None}
    np.savez(file, allow_pickle=False, format=FORMAT, **arrays)
    return file.getvalue()


def from_bytes(data: bytes, label: str) -> Model:
    try:
        with np.load(io.BytesIO(data), allow_pickle=False) as file:
            stored = dict(file)
        if (version := int(stored["format"])) <= FORMAT:
            return Model(**{field.name: _restored(field.name, stored) for field in fields(Model)})
    except NPZ_ERRORS:
        raise InputError(
            f"{label} is not a dpca model, or is damaged. Restore it or fit again."
        ) from None
    raise InputError(f"{label} has format {version}, from a newer dpca. Upgrade dpca.")


def _restored(name: str, stored: Mapping[str, Array]) -> Any:
    if name in _OPTIONAL and name not in stored:
        return None
    value = stored[name]
    if name in _TUPLES:
        return tuple(value.tolist())
    return value if value.ndim else value.item()


def read_model(file: Location) -> Model:
    is_zip = file.read(0, 2) == b"PK"  # so that a terabyte named by mistake is not read
    return from_bytes((is_zip and file.read()) or b"", str(file))


def replaceable_model(file: Location) -> Model | None:
    """The model at `file`, if any. Anything else there is an error, for nothing is overwritten."""
    if (file.parent / "run.json").entry() is not None:
        raise InputError(f"{file} is inside a published version. Save the model elsewhere.")
    if file.entry() is None:
        return None
    try:
        return read_model(file)
    except InputError:
        raise InputError(
            f"{file} exists and is not a dpca model. Choose another file name."
        ) from None


def save(model: Model, file: Location) -> str | None:
    earlier, backup = replaceable_model(file), None
    if earlier is not None and earlier.id != model.id:
        stem = file.name.removesuffix(".npz")
        backups = (file.parent / f"{stem}.v{number}.npz" for number in itertools.count(1))
        backup = next(backup for backup in backups if backup.entry() is None)
        backup.write(to_bytes(earlier), durable=True)
    file.write(to_bytes(model), durable=True)
    return None if backup is None else str(backup)
