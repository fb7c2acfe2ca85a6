"""CSV and TSV files: parsed once, side by side, and typed on the evidence of every cell."""

from __future__ import annotations

import os
from collections.abc import Collection, Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import reduce
from itertools import accumulate, islice

import pyarrow as pa

from dpca.errors import InputError, counted, listed
from dpca.fs import Entry
from dpca.fs.temporary import TemporaryFolder
from dpca.settings import ReadSettings
from dpca.sources.arrow import from_texts
from dpca.sources.features import ExpectedSchema
from dpca.sources.files import Listing
from dpca.sources.names import is_identifier, matching_names
from dpca.sources.source import digest
from dpca.sources.tables.csv import numbers
from dpca.sources.tables.csv.cells import NOT_DATA
from dpca.sources.tables.csv.file import CsvFile
from dpca.sources.tables.csv.part import CsvPart
from dpca.sources.tables.csv.survey import Survey, side_by_side, surveys
from dpca.sources.tables.roles import Roles
from dpca.sources.tables.source import TableSource, table_source
from dpca.sources.tables.table import Table
from dpca.sources.tables.totals import Totals


def open_csv(
    listing: Listing, settings: ReadSettings, expected: ExpectedSchema | None
) -> TableSource:
    files = _Files(listing, settings, expected)
    with files.staging.location.explaining("write"):
        files.survey_all()
        while True:
            roles = files.roles()
            kinds = files.kinds()
            parts = list(files.parts(roles))
            # Rarely, the first lines have misled as to which columns are numbers, or their mark.
            misread = [part.file for part in parts if not files.serves(part)]
            if not misread:
                break
            files.add(files.opened(file.entry) or file for file in misread)
        files.check(parts)

    source = table_source(Table.of_files(listing, parts), lambda _: roles)
    notes = []
    if not all(part.file.head.has_names for part in parts):
        notes.append("The first row holds numbers, so it is data. If not, pass `header=True`.")
    if titles := max(part.file.head.titles for part in parts):
        notes.append(f"Passed over {counted(titles, 'line')} above the table.")
    if blank := [name for name in roles.carried if kinds[name] == pa.null()]:
        notes.append(f"No values, so left out of the features: {listed(blank)}.")
    identity = [source.identity, *files.options]
    memo = files.memo()
    return replace(source, keep_alive=files.staging, identity=identity, memo=memo).noting(*notes)


@dataclass
class _CsvColumns:
    """This shows the columns of CSV files to the code that gives them their roles."""

    types: dict[str, pa.DataType]
    keys: Collection[str]
    first_cells: Mapping[str, list[str]]
    files: _Files | None = None
    """More cells are read from these files when the first do not tell."""
    rows: int = 0
    """It is zero until the files are parsed."""
    repeating: Collection[str] = ()
    decimal: str | None = None

    def heads(self, names: Sequence[str]) -> dict[str, pa.Array]:
        cells = self.files.first_cells(names) if self.files else self.first_cells
        return {
            name: from_texts(numbers.ungrouped(cells.get(name, []), self.decimal)) for name in names
        }

    def may_count_rows(self, names: Sequence[str]) -> list[str]:
        return list(names)

    def repeats(self, name: str) -> bool:
        return name in self.repeating


class _Files:
    """This holds what is known of each file, from an earlier run or from parsing it."""

    def __init__(
        self, listing: Listing, settings: ReadSettings, expected: ExpectedSchema | None
    ) -> None:
        self.listing = listing
        self.settings = settings
        self.expected = expected
        self.label = str(listing.location)
        self.staging = TemporaryFolder()
        self.keys = list(listing.partition(listing.files[0])[1])
        # These are part of stored fingerprints, so the newer options join only when they are used.
        self.options = [settings.decimal, settings.header, settings.delimiter]
        if settings.encoding != "utf-8":
            self.options.append(settings.encoding)
        if settings.rows_are_data:
            self.options.append("rows_are_data")
        fitted = expected.categorical if expected else {}
        self._levels = {name.casefold(): levels for name, levels in fitted.items()}
        self._categorical = list(getattr(settings, "categorical", fitted) or ())
        self._threads = settings.workers or min(os.cpu_count() or 1, 16)
        self._surveys: dict[Entry, Survey] = {}
        self._opened: dict[Entry, CsvFile | None] = {}

    def opened(self, entry: Entry) -> CsvFile | None:
        if entry not in self._opened:
            known = (self.expected and self.expected.features.names) or ()
            location = self.listing.root / entry.name
            file = CsvFile.open(location, entry, self.settings, known)
            self._opened[entry] = file and replace(file, missing_words=self._missing_words(file))
        return self._opened[entry]

    def _missing_words(self, file: CsvFile) -> dict[str, list[str]]:
        """Give, for each categorical column of a file, the bare words that stand for a gap."""
        # A writer that quotes no text cannot quote a level that a model knows, such as NA.
        may_be_bare = b'"' not in file.top or (self.expected and self.expected.has_bare_levels)
        found = {}
        for name in matching_names(self._categorical, file.head.names):
            known = self._levels.get(name.casefold(), ()) if may_be_bare else ()
            found[name] = [word for word in numbers.MISSING_WORDS if word not in known]
        return found

    def _key(self, entry: Entry) -> str:
        root = self.listing.root.canonical
        return digest(root, entry, self.options, self._categorical).hex()

    def survey_all(self) -> None:
        remembered = self.listing.remembered()
        for entry in self.listing.files if remembered else ():
            if plain := remembered.get(self._key(entry)):
                file = self.listing.root / entry.name
                self._surveys[entry] = Survey.of_plain(plain, file, entry, self.settings.encoding)
        self.add(self._guessing(e for e in self.listing.files if e not in self._surveys))

    def add(self, files: Iterable[CsvFile]) -> None:
        found = surveys(files, self.staging.path, self._threads)
        known = self._surveys | {survey.file.entry: survey for survey in found}
        self._surveys = {entry: known[entry] for entry in self.listing.files if entry in known}

    def _guessing(self, entries: Iterable[Entry]) -> Iterator[CsvFile]:
        """Give each file with the features that its first lines show to be plain numbers."""
        last = None
        for entry in entries:
            file = last and last.twin(self.listing.root / entry.name, entry)
            if file is None and (file := self.opened(entry)):
                cells = file.head.cells_by_name()
                features: list[str] = []
                types = {name: numbers.first_type(column) for name, column in cells.items()}
                with suppress(InputError):  # all the cells will tell
                    features = self._assigned(_CsvColumns(types, self.keys, cells)).features
                found = {name: cells[name] for name in features if name in cells}
                plain, decimal = numbers.plain_types(found, self.settings.decimal)
                file = replace(file, numbers=plain, decimal=decimal)
                last = file
            if file:
                yield file

    def _assigned(self, columns: _CsvColumns) -> Roles:
        columns.types |= {key: pa.string() for key in self.keys if key not in columns.types}
        return Roles.assign(columns, self.settings, self.expected, self.label)

    def _evidence(self) -> dict[str, numbers.Evidence]:
        merged: dict[str, numbers.Evidence] = {}
        for survey in self._surveys.values():
            for name, column in survey.evidence.items():
                merged[name] = merged[name].merge(column) if name in merged else column
        if not self._has_decimal_points(merged.values()):
            return merged
        fitted = (self.expected and self.expected.features.names) or ()
        return {n: c if n in fitted else c.with_decimal_points() for n, c in merged.items()}

    def _has_decimal_points(self, columns: Collection[numbers.Evidence]) -> bool:
        if self.settings.decimal:
            return self.settings.decimal == "."
        delimiters = {found.file.delimiter for found in self._surveys.values()}
        if ";" in delimiters or any(column.commas for column in columns):
            return False
        return "," in delimiters or any(column.dots for column in columns)

    def kinds(self) -> dict[str, pa.DataType]:
        """Give the types of the columns of all the files, as their cells look."""
        found = {name: column.apparent_type for name, column in self._evidence().items()}
        return dict.fromkeys(self.keys, pa.string()) | found

    def roles(self) -> Roles:
        evidence = self._evidence()
        types = {name: column.apparent_type for name, column in evidence.items()}
        if all(kind == pa.null() for kind in types.values()):
            raise InputError(f"{self.label} has no rows. Check the job that writes it.")
        rows = sum(group.rows for found in self._surveys.values() for group in found.groups)
        decimal = self.settings.decimal or numbers.shown_mark(evidence.values())
        repeating = {name for name, column in evidence.items() if column.repeats}
        columns = _CsvColumns(
            types, self.keys, {}, files=self, rows=rows, repeating=repeating, decimal=decimal
        )
        return self._assigned(columns)

    def first_cells(self, names: Sequence[str]) -> dict[str, list[str]]:
        """Give the first values of each column, from the first file in which it has any."""
        found: dict[str, list[str]] = {}
        for entry in list(self._surveys):
            evidence = self._surveys[entry].evidence
            wanted = [n for n in names if n not in found and n in evidence and evidence[n].filled]
            if not wanted or (file := self.opened(entry)) is None:
                continue
            on_top = file.head.cells_by_name()
            if not all(on_top.get(name) or evidence[name].head for name in wanted):
                self.add([file])  # its first lines have none, and no cell is remembered
                evidence = self._surveys[entry].evidence
            for name in wanted:
                found[name] = max(list(evidence[name].head), on_top.get(name, []), key=len)
            if len(found) == len(names):
                break
        return found

    def parts(self, roles: Roles) -> Iterator[CsvPart]:
        evidence = self._evidence()
        read = set(roles.read)
        features = set(roles.features)
        if roles.auxiliary.weights in evidence:  # they are parsed as numbers too
            features.add(roles.auxiliary.weights)
        types = {
            name: column.feature_type(is_vector=name in roles.vectors)
            if name in features
            else column.carried_type(identifies=is_identifier(name))
            for name, column in evidence.items()
            if name in read
        }
        everywhere = {name: evidence[name] for name in features}
        schemas: dict[tuple[str, ...], pa.Schema] = {}
        for entry, found in self._surveys.items():
            file = found.file
            groups = found.groups
            own = {name: column for name, column in found.evidence.items() if name in features}
            decimal = self.settings.decimal or numbers.decimal_mark(
                own, everywhere, file.delimiter, file.label
            )
            names = tuple(name for name in found.evidence if name in types)
            if names not in schemas:
                schemas[names] = pa.schema([(name, types[name]) for name in names])
            edges = [0, *accumulate(group.rows for group in groups)]
            text = [group.text_bytes // max(group.rows, 1) for group in groups]
            partition, keys = self.listing.partition(entry)
            yield CsvPart(
                label=file.label,
                schema=schemas[names],
                # A block that began in the middle of a compressed file would unpack all before it.
                edges=edges if file.is_seekable else [0, edges[-1]],
                stored_text=text if file.is_seekable else [max(text)],
                name=entry.name,
                stamp=f"{entry.stamp}:{decimal}{':NA' if found.has_missing_words else ''}",
                partition=partition,
                keys=keys,
                file=file,
                groups=groups,
                features=features,
                decimal=decimal,
            )

    def serves(self, part: CsvPart) -> bool:
        """Tell whether what is known of a file holds for these features and this decimal mark."""
        file = part.file
        checked = self._surveys[part.file.entry].checked
        types = dict(zip(part.schema.names, part.schema.types, strict=True))
        is_text = any(n not in part.features or types[n] == pa.string() for n in file.numbers)
        return not is_text and file.decimal in (None, part.decimal) and checked in ("", _use(part))

    def check(self, parts: Iterable[CsvPart]) -> None:
        """Refuse a cell that should be a number and is not, and a row of totals."""
        parts = [part for part in parts if part.groups[0].staged]
        tasks = ((part, group) for part in parts for group in part.groups)
        found = side_by_side(lambda task: task[0].checked(task[1]), tasks, self._threads)
        for part in parts:
            totals = reduce(Totals.merge, islice(found, len(part.groups)))
            if not self.settings.rows_are_data and (line := totals.find()) is not None:
                raise InputError(
                    f"Line {line} of {part.label} holds the totals or the means of the others. "
                    f"{NOT_DATA}"
                )
            entry = part.file.entry
            self._surveys[entry] = replace(self._surveys[entry], checked=_use(part))

    def memo(self) -> dict[str, object]:
        """Give what the next run should remember.

        If no file was parsed, the last memo still holds.
        """
        if not any(found.groups[0].staged for found in self._surveys.values()):
            return {}
        return {self._key(entry): found.plain() for entry, found in self._surveys.items()}


def _use(part: CsvPart) -> str:
    """Give a fingerprint of how a part's cells are used: its features and its decimal mark."""
    return digest(sorted(part.features), part.decimal).hex()
