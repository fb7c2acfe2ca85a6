"""Sources at `frozen://`, whose addresses and stamps are the same on every machine.

A DEST knows its source by these, so only such a source can be appended to after it is unpacked.
"""

import hashlib
from pathlib import Path

import fsspec


class FrozenFileSystem(fsspec.AbstractFileSystem):
    """The folder `source` of the working directory, stamped by content as S3 does it."""

    protocol = "frozen"

    def info(self, path, **options):
        file = Path("source", name := self._strip_protocol(path))
        if file.is_dir():
            return {"name": name, "type": "directory", "size": 0}
        data = self.cat_file(name)
        tag = hashlib.md5(data).hexdigest()
        return {"name": name, "type": "file", "size": len(data), "ETag": tag}

    def ls(self, path, detail=True, **options):
        name = self._strip_protocol(path)
        found = [self.info(f"{name}/{child.name}") for child in Path("source", name).iterdir()]
        return found if detail else [entry["name"] for entry in found]

    def cat_file(self, path, start=None, end=None, **options):
        try:
            return Path("source", self._strip_protocol(path)).read_bytes()[start:end]
        except NotADirectoryError:
            raise FileNotFoundError(path) from None


fsspec.register_implementation("frozen", FrozenFileSystem, clobber=True)
