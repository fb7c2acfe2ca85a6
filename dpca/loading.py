"""Finding a model. A service that projects queries loads NumPy, and little else, for this."""

from __future__ import annotations

import re
from collections.abc import Mapping
from contextlib import suppress
from typing import TYPE_CHECKING, Any

from dpca.errors import InputError
from dpca.fs import Address, Location, locate
from dpca.model import Projection, files
from dpca.objects.model import Model, model_of

if TYPE_CHECKING:
    from dpca.result import Result


def load_model(path: Address | Model, storage_options: Mapping[str, Any] | None = None) -> Model:
    """The model in a file, or that of the newest version of a DEST."""
    if isinstance(path, Model):
        return path
    place = locate(path, storage_options)
    if (current := _plainly_current(place)) is not None:
        return model_of(current)
    return found if isinstance(found := model_or_result(place), Model) else found.model


def model_or_result(place: Location) -> Model | Result:
    if (entry := place.entry()) is None:
        raise InputError(f"There is nothing at {place}. Give a model file or a DEST.")
    if not entry.is_folder:
        return model_of(files.read(place))
    from dpca.dest.version import Version
    from dpca.result import Result

    return Result(Version.open(place))


def _plainly_current(dest: Location) -> Projection | None:
    """The model that a DEST's records agree on. Whatever is unusual is left to `Version`."""
    with suppress(InputError):
        commit = (dest / "latest.json").read_json() or {}
        if commit.get("format") == 2 and re.fullmatch(
            r"v\d+", version := str(commit.get("version"))
        ):
            model = files.read(dest / version / "model.npz")
            run = dest / version / "run.json"
            if model.settings and model.id == (run.read_json() or {}).get("model"):
                return model
    return None
