"""From a URL and `storage_options` to the location, of the class that suits its file system."""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import fsspec

from dpca.errors import InputError
from dpca.fs.http import HttpLocation
from dpca.fs.remote import RemoteLocation
from dpca.fs.systems import AzureLocation, BucketLocation, FtpLocation, S3Location
from dpca.secrets import logins, redact_url, scrub, secrets_of

_EXTRAS = {
    "s3": ("s3", "s3a"),
    "gcs": ("gs", "gcs"),
    "azure": ("az", "abfs", "abfss"),
    "sftp": ("sftp", "ssh"),
}
_KINDS: dict[str, type[RemoteLocation]] = {
    "s3": S3Location,
    "abfs": AzureLocation,
    "gcs": BucketLocation,
    "http": HttpLocation,
    "ftp": FtpLocation,
}


def locate_url(url: str, options: Mapping[str, Any]) -> RemoteLocation:
    """Give the location of a URL, of the class that suits its file system."""
    label = redact_url(url).rstrip("/")
    chosen = options_for(url, options)
    secrets = secrets_of(url, chosen)
    # A library would take the user for the host, and send the rest of the password there.
    if any(re.match(r"[^@]*[/?#]", login) for login in logins(url)):
        raise InputError(
            f"The password for {label} holds /, ? or #, which end a URL's host. Give it in "
            "storage_options. If the @ is part of the path, write it as %40."
        )
    try:
        fs, path = fsspec.url_to_fs(url, **chosen)
    except Exception as error:
        reason = scrub(str(error), secrets).rstrip(".")
        advice = _advice(url, error)
    else:
        protocols = [fs.protocol] if isinstance(fs.protocol, str) else fs.protocol
        kind = next((_KINDS[name] for name in protocols if name in _KINDS), RemoteLocation)
        return kind(fs, path, label, secrets)
    raise InputError(f"Cannot open {label}: {reason}. {advice}")


def options_for(url: str, options: Mapping[str, Any]) -> dict[str, Any]:
    """Give the options for every URL, overruled by those for each folder that holds `url`."""
    chosen = {key: value for key, value in options.items() if "://" not in key}
    for prefix in sorted(options.keys() - chosen.keys(), key=len):
        if not isinstance(options[prefix], Mapping):
            raise InputError(f"The storage_options for {prefix} should be a table of options.")
        if re.match(rf"{re.escape(prefix.rstrip('/'))}($|[/?])", url):
            chosen |= options[prefix]
    return chosen


def _advice(url: str, error: Exception) -> str:
    for extra, protocols in _EXTRAS.items():
        if isinstance(error, ImportError) and url.partition("://")[0] in protocols:
            return f"Install dpca with its extra: pip install '.[{extra}]'."
    return "Check the URL and storage_options."
