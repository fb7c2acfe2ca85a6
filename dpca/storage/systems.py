"""What particular file systems can do, or get wrong, beyond fsspec's common ground."""

from __future__ import annotations

import logging
from typing import Any

from dpca.storage.location import Location
from dpca.storage.remote import Info, RemoteLocation

# It logs a traceback for each fault that dpca goes on to explain.
logging.getLogger("gcsfs").addHandler(logging.NullHandler())


class BucketLocation(RemoteLocation):
    """On S3 and GCS a copy is whole once it is answered, and a range may count from the end."""

    _counts_from_end = True

    def _copy_to(self, target: Location) -> None:
        self._ask("copy", lambda fs: fs.cp_file(self.path, target.path))


class S3Location(BucketLocation):
    def _fetch(self, fs: Any, start: int, stop: int | None) -> bytes:
        # Otherwise s3fs asks for the size first, to see whether to split the request.
        return bytes(fs.cat_file(self.path, start=start or None, end=stop, max_concurrency=1))


class FtpLocation(RemoteLocation):
    """fsspec takes whatever the server refuses for something that is not there."""

    def _fetch(self, fs: Any, start: int, stop: int | None) -> bytes:
        try:
            return super()._fetch(fs, start, stop)
        except FileNotFoundError as error:
            self._describe(fs)  # fails too, if the file is truly absent
            raise error.__cause__ or error from None

    def _list(self, fs: Any) -> list[Info]:
        if not (found := super()._list(fs)):
            fs.ftp.dir(self.path, lambda line: None)
        return found
