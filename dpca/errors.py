"""The failures that dpca explains. Each message says what, where, and what to do.

A message names a setting as its keyword in backticks, which the command line turns into a flag.
"""

from collections.abc import Iterable, Mapping, Sequence
from difflib import get_close_matches
from typing import Any

from dpca.secrets import redact_url


class DpcaError(Exception):
    """A run failed for a reason that its message gives in full, less any credentials."""

    exit_status = 1
    is_logged = False
    """A flow has logged it. That meets the same error more than once on its way out."""

    def __init__(self, message: str) -> None:
        super().__init__(redact_url(message))


class InputError(DpcaError, ValueError):
    """The data or the settings are at fault, so trying again cannot help."""

    exit_status = 2


class ShrunkError(InputError):
    """The source has lost too many of the rows that were published."""


class AccuracyError(DpcaError):
    """The result cannot be held to the accuracy promise."""


class SourceChangedError(DpcaError):
    """The source was written to while it was being read."""


class StorageError(DpcaError):
    """Storage failed in a way that may pass."""


class ClusterError(DpcaError):
    """The Dask cluster cannot run the job."""


class DriftError(DpcaError):
    """The rows have drifted from the model. `result` is the current version, if there is one."""

    exit_status = 3

    def __init__(self, message: str, result: Any = None) -> None:
        super().__init__(message)
        self.result = result


class HeldError(DriftError):
    """The rows have drifted, so nothing was published."""

    def __init__(
        self,
        message: str,
        result: Any = None,
        finding: str = "",
        verdict: Mapping[str, Any] | None = None,
    ) -> None:
        super().__init__(message, result)
        self.finding = finding
        self.verdict = verdict or {}


class BusyError(DpcaError):
    """Another run holds the destination."""


def suggestion(word: str, known: Iterable[str]) -> str:
    """Give a sentence that offers the nearest known word, or nothing if none is near."""
    by_folded = {name.casefold(): name for name in known}
    nearest = get_close_matches(word.casefold(), by_folded, n=1)
    return f" Did you mean {by_folded[nearest[0]]!r}?" if nearest else ""


def listed(names: Sequence[object], most: int = 8) -> str:
    """Join the first few `names` with commas, and count the rest."""
    shown = ", ".join(map(str, names[:most]))
    return shown if len(names) <= most else f"{shown} and {len(names) - most:,} more"


def shortened(text: str, most: int = 120) -> str:
    """Cut `text` to `most` characters, for a message."""
    text = redact_url(text)  # cut short, a credential might not be known for one
    return text if len(text) <= most else f"{text[: most - 3]}..."


def counted(count: int, noun: str) -> str:
    """Give a count with its noun, such as "1 row" or "2,000 rows"."""
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def byte_size(size: float) -> str:
    """Spell a size as the setting `memory` takes it."""
    for unit, factor in (("TB", 1e12), ("GB", 1e9), ("MB", 1e6)):
        if size >= factor:
            return f"{size / factor:.{0 if size >= 100 * factor else 1}f}{unit}"
    return f"{size / 1e3:.0f}kB"
