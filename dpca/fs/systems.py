"""What particular file systems can do, or get wrong, beyond fsspec's common ground."""

from __future__ import annotations

import logging
from contextlib import suppress
from typing import Any

from fsspec.asyn import sync

from dpca.fs.location import Location
from dpca.fs.remote import Info, RemoteLocation

# It logs a traceback for each fault that dpca goes on to explain.
logging.getLogger("gcsfs").addHandler(logging.NullHandler())


class BucketLocation(RemoteLocation):
    """This is S3 or GCS, where a copy is whole once it is answered, and a range may count from the
    end.
    """

    _counts_from_end = True

    def _copy_to(self, target: Location) -> None:
        self._ask("copy", lambda fs: fs.cp_file(self.path, target.path))


class S3Location(BucketLocation):
    def _list(self, fs: Any) -> list[Info]:
        # s3fs's `ls` goes on to list the parent of a folder that is empty.
        return list(sync(fs.loop, fs._lsdir, self.path)) if self.path else super()._list(fs)

    def _fetch(self, fs: Any, start: int, stop: int | None) -> bytes:
        # Otherwise s3fs asks for the size first, to see whether to split the request.
        return bytes(fs.cat_file(self.path, start=start or None, end=stop, max_concurrency=1))


class AzureLocation(RemoteLocation):
    def _copy_to(self, target: Location) -> None:
        """Copy only over the target as it was before, lest a late write undo a newer one."""
        from azure.core import MatchConditions
        from azure.core.exceptions import ResourceModifiedError

        assert isinstance(target, RemoteLocation)
        before = target._ask("list", target._describe)
        data = self.read()

        def put(fs: Any) -> None:
            assert before is not None
            with suppress(ResourceModifiedError):
                unchanged = MatchConditions.IfNotModified
                fs.pipe_file(target.path, data, etag=before["etag"], match_condition=unchanged)

        if data is None:
            return
        if before:
            target._ask("write", put)
        else:
            target.create(data)


class FtpLocation(RemoteLocation):
    """This is an FTP server. fsspec takes whatever that refuses for something that is not there."""

    def _fetch(self, fs: Any, start: int, stop: int | None) -> bytes:
        try:
            return super()._fetch(fs, start, stop)
        except FileNotFoundError as error:
            self._describe(fs)  # fails too, if the file is truly absent
            raise error.__cause__ or error from None

    def _list(self, fs: Any) -> list[Info]:
        found = super()._list(fs)
        if not found:
            fs.ftp.dir(self.path, lambda line: None)  # this fails if the listing was refused
        return found
