"""Finding a model. A service that projects queries loads NumPy, and little else, for this."""

from __future__ import annotations

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from dpca.errors import InputError
from dpca.fs import Address, Location, locate
from dpca.model import Model, files

if TYPE_CHECKING:
    from dpca.result import Result


def load_model(path: Address | Model, storage_options: Mapping[str, Any] | None = None) -> Model:
    """Load a model.

    Args:
        path: A model's file, or a DEST, which gives the model of its newest version.
        storage_options: What fsspec needs to reach a URL.

    Example:
        >>> dpca.load_model("out").transform(query)
    """
    if isinstance(path, Model):
        return path
    location = locate(path, storage_options)
    if (current := _plainly_current(location)) is not None:
        return current
    found = model_or_result(location)
    return found if isinstance(found, Model) else found.model


def model_or_result(location: Location) -> Model | Result:
    """Open a model's file, or else the DEST or the version that a folder is."""
    entry = location.entry()
    if entry is None:
        raise InputError(f"There is nothing at {location}. Give a model file or a DEST.")
    if not entry.is_folder:
        return files.read(location)
    from dpca.dest.version import Version
    from dpca.result import Result

    return Result(Version.open(location))


def _plainly_current(dest: Location) -> Model | None:
    """Give the model that a DEST's records agree on. Whatever is unusual is left to `Version`."""
    with suppress(InputError):
        commit = (dest / "latest.json").read_json() or {}
        version = str(commit.get("version"))
        if commit.get("format") != 2 or not re.fullmatch(r"v\d+", version):
            return None
        model = files.read(dest / version / "model.npz")
        run = (dest / version / "run.json").read_json() or {}
        if model.settings and model.id == run.get("model"):
            return model
    return None
