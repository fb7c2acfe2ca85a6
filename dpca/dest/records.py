"""The JSON files of a DEST. Each has a kind and a format, and is validated whenever it is read."""

from __future__ import annotations

import json
import re
from typing import Annotated, Any, ClassVar, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    ConfigDict,
    Field,
    ValidationError,
    field_validator,
    model_validator,
)

from dpca.errors import InputError
from dpca.fs import Location
from dpca.fs.packing import from_the_future
from dpca.settings import FormatName

COMMIT = "latest.json"
RUN = "run.json"
MANIFEST = "manifest.json"
MODEL = "model.npz"
HISTORY = "history.npz"
WORK = ".dpca"
"""This folder holds all that readers do not need: the lock, drafts, summaries and the run log."""
VERSION = r"v[1-9]\d{0,17}"
SHARED_TABLE = r"(scores|reconstructed)\.delta"
"""The results of a shared format lie in such a folder, beside the versions."""


def _inside(path: str) -> str:
    if {"", ".", ".."} & set(path.split("/")) or "\0" in path:
        raise ValueError("should be a path inside the DEST")
    return path


Count = Annotated[int, Field(ge=0)]
Inside = Annotated[str, AfterValidator(_inside)]
VersionName = Annotated[str, Field(pattern=f"^{VERSION}$")]
Owned = Annotated[Inside, Field(pattern=rf"^({VERSION}(/|$)|{SHARED_TABLE}/|\.dpca/draft)")]


def in_table(name: str) -> bool:
    """Tell whether a name in a manifest is that of a file in a shared table."""
    return re.match(f"{SHARED_TABLE}/", name) is not None


def damaged_file(file: Location, finding: str) -> InputError:
    return InputError(f"{file} is damaged: {finding}. Restore it, or use a new DEST.")


class Strict(BaseModel):
    model_config = ConfigDict(extra="forbid", frozen=True, strict=True, defer_build=True)


class Record(Strict):
    """This is a JSON file whose fields are checked when it is read."""

    KIND: ClassVar[str]
    FORMAT: ClassVar[int] = 1

    @classmethod
    def find(cls, file: Location) -> Self | None:
        """Read the record in `file`, or give None if there is no such file."""
        if (document := file.read_json()) is None:
            return None
        # Releases before 0.3 wrote no kind.
        version = document.pop("format", None)
        kind = document.pop("kind", cls.KIND)
        if type(version) is not int or version < 1 or kind != cls.KIND:
            raise InputError(f"{file} is damaged, or was not written by dpca. Check the path.")
        if version > cls.FORMAT:
            raise from_the_future(file, version)
        try:
            return cls.model_validate(document)
        except ValidationError as error:
            fault = error.errors()[0]
            where = ".".join(map(str, fault["loc"]))
            problem = fault["msg"].split(", ", 1)[-1]
            raise damaged_file(file, f"{where}: {problem}".removeprefix(": ")) from None

    @classmethod
    def read(cls, file: Location) -> Self:
        """Read the record in `file`, which must be there."""
        if (record := cls.find(file)) is None:
            raise InputError(f"{file} is missing. Restore it, or use a new DEST.")
        return record

    def plain(self) -> dict[str, Any]:
        """Give the record as it is stored, with only the fields that were set."""
        return {"format": self.FORMAT, "kind": self.KIND, **self.model_dump(exclude_unset=True)}

    def to_bytes(self, indent: int | None = 2) -> bytes:
        return json.dumps(self.plain(), indent=indent).encode() + b"\n"


class Commit(Record):
    """This is latest.json, which says what is published. A run's work counts once this names it."""

    KIND = "commit"
    FORMAT = 2
    version: VersionName
    rows: Count
    versions: list[VersionName]
    """These are in the order in which they are pruned."""
    pinned: VersionName | None = None
    highest: Count = 0
    """After a rollback, this is the number of the newest version that there has been."""

    @model_validator(mode="after")
    def _agrees(self) -> Self:
        if self.versions[-1:] != [self.version]:
            raise ValueError("its version is not the last of its versions")
        if self.pinned not in (None, *self.versions):
            raise ValueError("it pins a version that it does not have")
        return self

    def at(self, version: str, rows: int, keep: int | None) -> Self:
        """Make `version` the current one, and keep so many, not counting a pinned one."""
        versions = list(dict.fromkeys([*self.versions, version]))
        kept = {self.pinned, *versions[-(keep or len(versions)) :]}
        versions = [name for name in versions if name in kept]
        return self.model_copy(update={"version": version, "rows": rows, "versions": versions})

    def back_at(self, version: str, rows: int) -> Commit:
        """Go back to `version`, and pin it. The versions that this undoes are pruned first."""
        after = self.versions.index(version) + 1
        return Commit(
            version=version,
            rows=rows,
            versions=[*self.versions[after:], *self.versions[:after]],
            pinned=version,
            highest=max(self.highest, *(int(name[1:]) for name in self.versions)),
        )


class Journal(Record):
    """The journal lists the steps that publish a draft.

    Without a `commit`, the draft can never be published.
    """

    KIND = "journal"
    moves: list[Annotated[list[Owned], Field(min_length=2, max_length=2)]]
    commit: Commit | None
    prune: list[VersionName]


class PieceRecord(Strict):
    """These are files of a shared table that were written together, and are kept or replaced
    together.
    """

    files: dict[Inside, Count]
    """Each file has so many rows."""
    gaps: Count
    dropped: Count
    since: Count
    """If an append brought the files, the version had so many rows after it."""

    @property
    def rows(self) -> int:
        return sum(self.files.values())


class Manifest(Record):
    """This is manifest.json, which lists a version's files with their sizes and checksums."""

    KIND = "manifest"
    FORMAT = 3
    files: dict[Inside, Annotated[list[Count], Field(min_length=2, max_length=3)]]
    source: list[list[Any]]
    """This is the snapshot of the rows that the version covers."""
    pieces: list[PieceRecord] = []
    """A shared table consists of these, in the order of their rows."""
    table_schema: str | None = None
    """A shared table has this schema, as its log spells it."""

    @model_validator(mode="after")
    def _pieces_are_its_files(self) -> Self:
        if {name for p in self.pieces for name in p.files} != set(filter(in_table, self.files)):
            raise ValueError("its pieces are not the files of its table")
        return self

    @field_validator("source")
    @classmethod
    def _of_files_or_arrays(cls, entries: list[list[Any]]) -> list[list[Any]]:
        known = [(str, str), (str, str, int), (int, str, str, int), (int, str, str, int, list)]
        if any(tuple(map(type, entry)) not in known for entry in entries):
            raise ValueError("an entry is not that of a file or an array")
        return entries


class SourceRecord(Strict):
    location: str
    fingerprint: str | None
    meaning: str
    rows: Count
    features: Count
    dtype: str
    carried: list[str]
    set_aside: dict[str, str] = {}
    version: int | None = None
    origin: str | None = None
    """The source was first read here, in the one spelling of that address."""
    place: str | None = None
    """This run read it here."""
    stamp: str | None = None
    """One of its files had this stamp."""


class ScoresRecord(Strict):
    name: Literal["scores", "reconstructed"]
    format: FormatName
    rows: Count
    rows_added: Count
    components: Count
    dtype: str
    piece_rows: Annotated[int, Field(ge=1)]
    vector_column: str | None
    table_version: Count | None = None


class Population(Strict):
    """These are the rows that a sample was drawn from, and the share of their variance that is
    retained.
    """

    rows: Count
    retained: float


class FitRecord(Strict):
    fingerprint: str | None
    settings: dict[str, Any]
    needed_float64: bool
    needed_solver: str | None = None
    matching: Count | None = None
    """So many rows met its condition."""
    population: Population | None = None


class Verdict(Strict):
    verdict: str
    drifted: bool
    sudden: bool = False
    places: list[str] = []
    rows: Count
    score: float
    retained: float
    retained_at_fit: float
    mean_shift: float
    variance_ratios: list[float]
    features: list[dict[str, str | float]]


class Change(Strict):
    components_before: Count
    components_changed: bool
    degrees_turned: list[float]


class GapsRecord(Strict):
    values: Count
    rows_dropped: Count
    absent_chunks: Count
    empty_columns: list[str]


class ShownRow(Strict):
    row: Count
    squared_error: float
    t_squared: float
    scores: list[float]
    carried: dict[str, Any]


class RunRecord(Record):
    """This is run.json, which describes the run that last wrote a version."""

    KIND = "run"
    FORMAT = 2
    version: VersionName
    action: Literal["fit", "project", "append", "reconstruct", "denoise"]
    reason: str = ""
    finished: str
    source: SourceRecord
    settings: dict[str, Any]
    model: str
    solver: str
    solver_reason: str
    precision: str
    passes: Count
    rows_read: dict[str, Count]
    scores: ScoresRecord
    drift: Verdict | None
    drift_before_refit: Verdict | None = None
    fit: FitRecord | None
    change: Change | None
    libraries: dict[str, str]
    checks: dict[str, int | float]
    seconds: dict[str, float]
    missing: GapsRecord | None = None
    unseen_levels: dict[str, Count] = {}
    anomalous: Count | None = None
    clipped: Count | None = None
    """This and the two fields above count only among the rows that the run added."""
    constant_columns: list[str] = []
    absent_levels: list[Count] = []
    """These features are levels that no row is known to have. Only the model names them."""
    worst_rows: dict[Literal["squared_error", "t_squared"], list[ShownRow]] = {}

    @model_validator(mode="after")
    def _agrees(self) -> Self:
        if not self.scores.rows_added <= self.scores.rows == self.source.rows:
            raise ValueError("its counts of rows disagree")
        if self.scores.name == "scores" and not (self.missing and len(self.worst_rows) == 2):
            raise ValueError("it lacks missing or worst_rows")
        return self
