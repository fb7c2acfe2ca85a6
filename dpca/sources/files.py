"""The files of a source: one, a folder with hive partitions, or those that match a pattern."""

from __future__ import annotations

import posixpath
import re
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from fnmatch import fnmatchcase
from pathlib import PurePosixPath
from typing import Any, TypeVar
from urllib.parse import quote, unquote

from dpca.errors import InputError, listed
from dpca.fs import Entry, Location
from dpca.sources.logs import real_paths, refuse_logs

T = TypeVar("T")

_COPY = re.compile(
    r"(\.tmp|\.bak|\.inprogress|~)$|\.parquet[._-](?!(gz|gzip|snappy|zstd?|lz4|br)$)"
)
"""This matches a backup, or a file that is still being written."""
_SIDE_SHARE = 0.1
"""Files are side files if they hold less than this share of the bytes of the others."""
_CONVERT = "dpca does not read that, so convert it"
_UNREAD = {
    "Matrix Market": (r"\.mtx(\.gz)?$", "Give 10x's .h5 file instead, or save it as .h5ad or .npz"),
    "Zarr": (r"/(zarr\.json|\.zarray)$|\.zarr/", "Give the store's own path"),
    "GRIB": (r"\.gr(i?b)2?$", f"{_CONVERT} to NetCDF"),
    "Loom": (r"\.loom$", f"{_CONVERT} to .h5ad"),
    "ORC or Avro": (r"\.(orc|avro)$", f"{_CONVERT} to Parquet"),
}
"""These formats are not read from a folder. Each has the names of its files, and what to do."""
_MODEL = re.compile(rb"mean_residual\.npy.*explained_variance_ratio\.npy", re.DOTALL)
_DIRECTORY_BYTES = 2**13
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"


@dataclass(frozen=True)
class SourceFormat:
    """A format says how its files are recognized, and what opens them."""

    name: str
    opener: str
    """This is `module:function` under `dpca.sources`, called with a `Listing`, settings and schema.

    Without `suffixes` it takes a `Location` instead, and returns None if that is something else.
    """
    suffixes: str = ""
    """This regular expression matches the suffixes of its files."""
    loose_suffixes: str = ""
    """These count only if the user chose the file, as for notes.txt."""
    magic: bytes = b""
    """A file without such a suffix is known by these first bytes."""
    is_table: bool = True
    is_low_priority: bool = False
    """If true, its files are passed over when they are small beside those of another format."""
    may_be_at: Callable[[Location], object] = lambda _: True
    """For a format without `suffixes`, this tells whether a location may hold it, before any
    import.
    """

    def matches(self, file: str, *, is_chosen: bool = True) -> bool:
        """Tell whether a file's name has one of this format's suffixes."""
        loose = self.loose_suffixes if is_chosen else ""
        suffixes = "|".join(filter(None, (self.suffixes, loose)))
        return bool(suffixes and re.search(rf"\.({suffixes})$", file, re.IGNORECASE))


@dataclass(frozen=True)
class Listing:
    """A listing is the files of one format that a path, a folder or a pattern stands for."""

    location: Location
    """This is the location as the user gave it."""
    root: Location
    """This is the folder that the files are named relative to."""
    format: SourceFormat
    files: tuple[Entry, ...]
    """The files are in the order of their rows."""
    passed_over: tuple[str, ...]
    remembered: Callable[[], Mapping[str, Any]] = dict
    """This is the `memo` of an earlier opening."""

    @classmethod
    def of(
        cls, location: Location, known: Sequence[SourceFormat], *, tables_first: bool = False
    ) -> Listing:
        root, found, seen, is_folder = _find(location)
        alone = len(found) == 1 and not is_folder
        named = location.label.split("/")
        visible = [
            f for f in found if alone or (not _is_hidden(f.name, named) and (f.size or not f.stamp))
        ]
        formats = {f: _format(root / f.name, known, not is_folder, alone) for f in visible}
        if len(set(formats.values()) - {None}) > 1:
            formats |= {file: None for file in visible if _is_model(root / file.name)}
        kinds = [kind for kind in known if kind in formats.values()]
        sizes = {kind: sum(f.size for f in visible if formats[f] == kind) for kind in kinds}
        main_bytes = max((sizes[kind] for kind in kinds if not kind.is_low_priority), default=0)
        kinds = [k for k in kinds if not k.is_low_priority or sizes[k] >= _SIDE_SHARE * main_bytes]
        tables = [kind for kind in kinds if kind.is_table]
        if tables_first and tables:
            kinds = [kind for kind in tables if not kind.is_low_priority] or tables
        if tables or not kinds:
            names = [file.name for file in found if formats.get(file) or not kinds]
            refuse_logs(
                location, root, names, seen, parquet=not kinds or kinds[0].name == "Parquet"
            )
        if kinds and not (tables_first and tables):
            _refuse_unread(location, [f for f in visible if formats[f] is None], main_bytes)
        if not kinds:
            holds = f"It holds: {listed(sorted(f.name for f in found))}. " if is_folder else ""
            raise InputError(
                f"{location} is not {', '.join(kind.name for kind in known[:-1])} or "
                f"{known[-1].name}. {holds if found else 'It is empty. '}"
                "Give a source in one of these formats."
            )
        if len(kinds) > 1:
            names = [next(f.name for f in visible if formats[f] == kind) for kind in kinds[:2]]
            examples = [
                root / f"**/*{''.join(PurePosixPath(name).suffixes[-1:])}" for name in names
            ]
            raise InputError(
                f"{location} holds both {kinds[0].name} and {kinds[1].name} files, such as "
                f"{names[0]} and {names[1]}. Choose with a pattern: '{examples[0]}' or "
                f"'{examples[1]}'."
            )
        files = sorted((file for file in visible if formats[file] in kinds), key=_natural_order)
        _refuse_twins(root, files)
        others = sorted(file.name for file in visible if formats[file] not in kinds)
        return cls(location, root, kinds.pop(), tuple(files), tuple(others))

    @property
    def is_one_file(self) -> bool:
        """Tell whether the user named a file, and not a folder or a pattern."""
        return (self.root / self.files[0].name).path == self.location.path

    def each(self, function: Callable[[Entry], T]) -> list[T]:
        """Call a function on every file, several at a time."""
        threads = 32 if self.root.is_remote else 2
        turns = [self.files[first::threads] for first in range(min(threads, len(self.files)))]
        with ThreadPoolExecutor(threads) as pool:  # a task for each would cost as much as a footer
            found = list(pool.map(lambda files: list(map(function, files)), turns))
        return [found[at % threads][at // threads] for at in range(len(self.files))]

    def stamps_now(self) -> dict[str, str]:
        return {file.name: file.stamp for file in _find(self.location)[1]}

    def partition(self, file: Entry) -> tuple[str, dict[str, str | None]]:
        """Give the hive folders of `file`, and the keys and values that they spell."""
        folders, keys = partition_of(file.name)
        if list(keys) != list(partition_of(self.files[0].name)[1]):
            raise InputError(
                f"{self.root / file.name} and {self.root / self.files[0].name} lie under different "
                "partition keys. Move one, or choose the files with a pattern."
            )
        return folders, keys


def partition_of(name: str) -> tuple[str, dict[str, str | None]]:
    folders = [folder for folder in name.split("/")[:-1] if "=" in folder]
    pairs = [[unquote(word) for word in folder.split("=", 1)] for folder in folders]
    return "/".join(folders), {key: None if value == _HIVE_NULL else value for key, value in pairs}


def partition_folders(keys: Mapping[str, str | None]) -> str:
    spelled = {key: _HIVE_NULL if value is None else value for key, value in keys.items()}
    return "/".join(f"{quote(key, '')}={quote(value, '')}" for key, value in spelled.items())


def is_pattern(location: Location) -> bool:
    return re.search(r"[*?[]", location.label) is not None


def _find(location: Location) -> tuple[Location, list[Entry], set[str], bool]:
    """Find the root, the files, the names of all that was met on the way, and whether it is a
    folder.
    """
    if (entry := location.entry()) is not None and not entry.is_folder:
        return location.parent, [entry._replace(name=location.name)], set(), False
    root = location
    words: list[str] = []
    while entry is None and is_pattern(root):
        words = [root.name, *words]
        root = root.parent
    listed = _walk(root, words) if entry or words else []
    found = [e for e in listed if not e.is_folder and _matches(e.name.split("/"), words)]
    if not (found or entry):
        bucket = " and that its bucket exists" if location.is_remote else ""
        raise InputError(f"There is nothing at {location}. Check the path{bucket}.")
    seen = {name for e in listed for name in (e.name, posixpath.dirname(e.name))}
    return root, found, seen, entry is not None


def _walk(root: Location, words: Sequence[str]) -> list[Entry]:
    """List all that a pattern could match.

    Libraries' globs pass over a folder that they cannot list.
    """
    found = []
    folders = [""]
    for word in [*words, "**"]:
        locations = [root / folder if folder else root for folder in folders]
        listings = root.each(_files if word == "**" else type(root).children, locations)
        level = [
            entry._replace(name=posixpath.join(folder, entry.name))
            for folder, entries in zip(folders, listings, strict=True)
            for entry in entries
        ]
        found += level
        folders = [
            entry.name
            for entry in level
            if entry.is_folder
            and fnmatchcase(posixpath.basename(entry.name), word)
            and not _is_hidden(entry.name, words)
        ]
    return found


def _files(folder: Location) -> list[Entry]:
    return list(folder.files())


def _matches(path: Sequence[str], words: Sequence[str]) -> bool:
    """Tell whether `words` match `path` or a folder that holds it."""
    if not (words and path):
        return not words
    if words[0] == "**":
        return _matches(path, words[1:]) or _matches(path[1:], words)
    return fnmatchcase(path[0], words[0]) and _matches(path[1:], words[1:])


def _is_hidden(name: str, named: Sequence[str]) -> bool:
    """Tell a marker, a checksum, an editor's lock or an unfinished job, unless it is `named`."""
    words = (word for word in name.split("/") if word not in named)
    return any(word.startswith((".", "_", "~$")) and "=" not in word for word in words)


def _is_model(file: Location) -> bool:
    """Tell whether it is a model of dpca's, which is no data wherever it lies."""
    return file.name.endswith(".npz") and bool(_MODEL.search(file.read(-_DIRECTORY_BYTES) or b""))


def _refuse_unread(source: Location, others: Sequence[Entry], main_bytes: int) -> None:
    """Refuse to take side files, such as a list of genes, for data that dpca cannot read."""
    for name, (pattern, advice) in _UNREAD.items():
        files = [file for file in others if re.search(pattern, file.name, re.IGNORECASE)]
        is_bulk = name in ("Matrix Market", "Zarr")  # whatever the size of these very files
        if files and (is_bulk or sum(file.size for file in files) >= _SIDE_SHARE * main_bytes):
            raise InputError(
                f"{source} holds {name} data, such as {files[0].name}, beside other files. "
                f"{advice}. If the others are what you mean, choose them with a pattern."
            )


def _refuse_twins(root: Location, files: Sequence[Entry]) -> None:
    seen: dict[str, str] = {}
    names = [] if root.is_remote else [file.name for file in files]
    for name, path in zip(names, real_paths(root, names), strict=True):
        if (twin := seen.setdefault(path, name)) != name:
            raise InputError(
                f"{root / twin} and {root / name} are one file, through a link, so its rows would "
                "count twice. Choose the files with a pattern."
            )


def _format(
    file: Location, known: Sequence[SourceFormat], is_chosen: bool, alone: bool
) -> SourceFormat | None:
    if kind := next((kind for kind in known if kind.matches(file.name, is_chosen=is_chosen)), None):
        return kind
    start = b"" if _COPY.search(file.name) and not alone else file.read(0, 16) or b""
    return next((kind for kind in known if kind.magic and start.startswith(kind.magic)), None)


def _natural_order(file: Entry) -> tuple[list[str | int], str]:
    words = re.split(r"([0-9]+)", file.name)
    return [int(word) if index % 2 else word for index, word in enumerate(words)], file.name
