"""A published version, as users open it."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import dataclass, field
from functools import cached_property
from typing import Any

from dpca.errors import InputError, listed
from dpca.model import Model, read_model
from dpca.storage import Location
from dpca.store.manifest import MANIFEST_FORMAT

FORMAT = 1
COMMIT = "latest.json"


def read_document(file: Location, newest: int = FORMAT) -> dict[str, Any] | None:
    """One of dpca's JSON files, unless it is of a format that this release does not know."""
    document = file.read_json()
    if document is not None and not isinstance(document.get("format"), int):
        raise InputError(f"{file} was not written by dpca. Check the path.")
    if document is not None and document["format"] > newest:
        raise InputError(
            f"{file} has format {document['format']}, from a newer dpca. Upgrade dpca."
        )
    return document


@dataclass(frozen=True, repr=False)
class Result:
    """One version of a destination: a model, and the scores that it gave."""

    location: Location
    version: str
    versions: tuple[str, ...]
    """All that the destination holds, oldest first."""
    rows: int
    run: Mapping[str, Any]
    """The contents of run.json."""
    is_new: bool = field(default=False, compare=False)
    """Whether the call that returned this published anything."""

    @classmethod
    def find(cls, dest: Location, version: str | None = None) -> Result | None:
        """A version of `dest`, by default the newest, or None if nothing is published there."""
        if (commit := read_document(dest / COMMIT)) is None:
            return None
        if not commit.keys() >= {"version", "versions", "rows"}:
            raise InputError(f"{dest / COMMIT} is damaged, or was not written by dpca. Restore it.")
        version = version or commit["version"]
        if version not in commit["versions"]:
            raise InputError(
                f"{dest} has no version {version!r}. It has: {listed(commit['versions'][::-1])}."
            )
        if (run := read_document(dest / version / "run.json")) is None:
            raise InputError(
                f"{dest / version / 'run.json'} is missing. Restore it, or use a new DEST."
            )
        # An append becomes visible with the commit, not with its files.
        rows = commit["rows"] if version == commit["version"] else run["scores"]["rows"]
        return cls(dest / version, version, tuple(commit["versions"]), rows, run)

    @classmethod
    def open(cls, place: Location, version: str | None = None) -> Result:
        """`place` is a destination, or one of its version folders."""
        found = cls.find(place, version)
        if found is None and re.fullmatch(r"v\d+|latest", place.name):
            found = cls.find(place.parent, None if place.name == "latest" else place.name)
        if found is None:
            raise InputError(
                f"No results are published at {place}. Check the path, or run the job."
            )
        return found

    def __repr__(self) -> str:
        return f"<dpca.Result: {self.rows:,} rows at {self.location}>"

    @property
    def path(self) -> str:
        """The version's folder."""
        return str(self.location) if self.location.is_remote else self.location.path

    @property
    def format(self) -> str:
        return str(self.run["scores"]["format"])

    @property
    def stem(self) -> str:
        """What the version stores: scores, or reconstructed rows."""
        return str(self.run["scores"]["name"])

    @property
    def values_location(self) -> Location:
        return self.location / f"{self.stem}.{self.format}"

    @property
    def drift(self) -> Mapping[str, Any] | None:
        """The verdict on the rows that were last projected with a kept model."""
        return self.run.get("drift")

    @cached_property
    def model(self) -> Model:
        return read_model(self.location / "model.npz")

    @cached_property
    def manifest(self) -> Mapping[str, Any]:
        file = self.location / "manifest.json"
        if (manifest := read_document(file, MANIFEST_FORMAT)) is None or "files" not in manifest:
            raise InputError(f"{file} is missing or damaged. Restore it, or use a new DEST.")
        return manifest

    @cached_property
    def scores(self) -> Any:
        """A lazy Dask array (rows, components), in the order of the source."""
        return self._lazy("scores")

    @cached_property
    def reconstructed(self) -> Any:
        """Of a version that `reconstruct` wrote: a lazy Dask array of rows in their first shape."""
        return self._lazy("reconstructed").reshape(self.rows, *self.model.feature_shape)

    def _lazy(self, stem: str) -> Any:
        from dpca.store.reading import lazy_rows, values_source

        if stem != self.stem:
            raise InputError(
                f"{self.location} holds {self.values_location.name}. Use .{self.stem}."
            )
        return lazy_rows(values_source(self))

    def to_pandas(self) -> Any:
        """The carried columns and the values as one data frame, in memory."""
        from dpca.store.reading import to_frame, values_source

        return to_frame(values_source(self))
