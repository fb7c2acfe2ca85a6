"""A zip file as a folder that can only be read."""

from __future__ import annotations

import zipfile
import zlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from functools import lru_cache
from typing import IO, Any, NoReturn

from dpca.errors import InputError
from dpca.fs import Bytes, Entry, Location, Request


class Archive(Location):
    """Its `path` lies within the archive. A file's stamp is its size and its checksum."""

    is_remote = False

    def __init__(self, file: Location) -> None:
        super().__init__("", file.label)
        self._file = file
        self._entry = file.entry()

    def root(self) -> Archive:
        """Give the folder that was zipped, if the archive holds that and not its contents."""
        children = [child for child in self.children() if child.name != "__MACOSX"]
        is_wrapped = len(children) == 1 and children[0].is_folder
        return (self / children[0].name).root() if is_wrapped else self

    @contextmanager
    def _opened(self) -> Iterator[zipfile.ZipFile]:
        try:
            yield _open(self._file, self._entry)
        except (zipfile.BadZipFile, zlib.error, EOFError, RuntimeError) as error:
            raise InputError(f"Cannot read {self}: {error}. Restore it or zip it again.") from None

    @property
    def canonical(self) -> str:
        return f"{self._file.canonical}/{self.path}"

    def entry(self) -> Entry | None:
        return next((child for child in self.parent.children() if child.name == self.name), None)

    def children(self) -> list[Entry]:
        found = {}
        for file in self.files():
            name, is_below, _ = file.name.partition("/")
            found[name] = Entry(name, True, 0, "") if is_below else file
        return list(found.values())

    def files(self) -> Iterator[Entry]:
        self._entry = self._file.entry()  # a listing must see an archive that has been replaced
        prefix = self.path and f"{self.path}/"
        with self._opened() as archive:
            newest = {member.filename: member for member in archive.infolist()}
        for name, member in newest.items():
            if name.startswith(prefix) and not member.is_dir():
                size = member.file_size
                yield Entry(name.removeprefix(prefix), False, size, f"{size}:{member.CRC}")

    def read(self, start: int = 0, stop: int | None = None) -> bytes | None:
        with self._opened() as archive:
            try:
                member = archive.getinfo(self.path)
            except KeyError:
                return None
            first, last, _ = slice(start, stop).indices(member.file_size)
            with archive.open(member) as file:
                file.seek(first)
                return file.read(max(last - first, 0))

    def read_each(self, requests: Iterable[Request]) -> Iterator[Bytes | None]:
        return ((self / name).read(start, stop) for name, start, stop in requests)

    def _unsupported(self, *arguments: Any, **options: Any) -> NoReturn:
        raise NotImplementedError

    open = write = move_to = flush = remove = _unsupported


@lru_cache(maxsize=2)
def _open(file: Location, entry: Entry | None) -> zipfile.ZipFile:
    """Open an archive once, since its table of contents grows with the chunks.

    Threads can share it.
    """
    stream: IO[bytes] = file.open(entry.size if entry else 0, 2**16)
    return zipfile.ZipFile(stream)
