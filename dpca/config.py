"""A job in a TOML file: its source, its destination, perhaps a model, and its settings."""

from __future__ import annotations

import os
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from dpca.errors import InputError, suggestion
from dpca.fs import is_folded_url
from dpca.settings import Settings, TransformSettings
from dpca.solvers import named

_ADDRESSES = ("source", "dest", "model")


@dataclass(frozen=True)
class Config:
    """This holds the contents of a job's TOML file."""

    source: str
    dest: str
    model: str | None
    """If there is a model, the job is a transform."""
    settings: TransformSettings

    @classmethod
    def load(
        cls, path: str | os.PathLike[str], overrides: Mapping[str, Any] | None = None
    ) -> Config:
        """Read and check the file at `path`. `overrides` overrule its settings."""
        if _is_url(path):
            raise InputError(f"{path} is a URL. Give a config file on this machine.")
        path = Path(path).expanduser()
        try:
            table = tomllib.loads(path.read_text(encoding="utf-8-sig"))
        except OSError as error:
            raise InputError(f"Cannot read {path}: {error.strerror}. Give a TOML file.") from None
        except (ValueError, RecursionError) as error:
            raise InputError(f"{path} is not valid TOML: {error}. Correct it.") from None
        table = {key.lower().replace("-", "_"): value for key, value in table.items()}
        for key in table.keys() - {*_ADDRESSES, *Settings.model_fields}:
            hint = suggestion(key, [*_ADDRESSES, *Settings.model_fields])
            if isinstance(table[key], dict) and not hint:
                hint = f" Settings stand at the top of the file, not under [{key}]."
            raise InputError(f"{path}: Unknown setting {key!r}.{hint}")
        name = table.get("source")
        source, dest, model = (_address(table.pop(key, None), key, path) for key in _ADDRESSES)
        if {**table, **(overrides or {})}.get("catalog"):  # a table in a catalog is no path
            source = name
        if source is None or dest is None:
            key = "dest" if source else "source"
            raise InputError(f'{path} has no {key}. Add a line: {key} = "path or URL"')
        kind = Settings if model is None else TransformSettings
        try:
            settings = kind.parse(table, overrides or {})
            named(getattr(settings, "solver", "auto"))
            return cls(source, dest, model, settings)
        except InputError as error:
            raise InputError(f"{path}: {error}") from None


def _address(value: object, key: str, config: Path) -> str | None:
    """Check the value of `key`, and take a path as relative to the `config` file."""
    if value is None:
        return None
    if not isinstance(value, str) or not value:
        raise InputError(f"{config}: {key} should be a path or a URL, in quotes.")
    return value if _is_url(value) else os.path.normpath(config.parent / os.path.expanduser(value))


def _is_url(address: str | os.PathLike[str]) -> bool:
    return "://" in os.fspath(address) or is_folded_url(os.fspath(address))
