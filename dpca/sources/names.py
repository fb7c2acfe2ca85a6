"""Finding the columns that a user named, and what a name says of its column."""

import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from dpca.errors import InputError, listed, suggestion

MOST_NAMED_ROWS = 100
"""If a table has no more rows than this, text that tells them apart is their names."""

# Both are matched against a name in snake case. The manual lists them.
_IDENTIFIER = re.compile(
    r"(.*_)?(ids?|uuid)|id_.*|(user|account|customer|item|row)id"
    r"|index|idx|(index_)?level_0|index_level_\d+|null_dask_index|unnamed(_\d+)+"
    r"|row_?(nr|no|num|number|names?)"
)
_LABEL = re.compile(
    r"labels?|target|class|year|month|day|(.*_)?(date|timestamp|ts)|zip|(zip|post|postal)_?code"
)
_NEW_WORD = re.compile(r"[\W_]+|(?<=[a-z\d])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])(?!Ds\b)")


def is_identifier(name: str) -> bool:
    return name in ("", "...1") or _IDENTIFIER.fullmatch(snake_case(name)) is not None


def is_label(name: str) -> bool:
    """Tell whether a name is that of a class, a date or a place, whose numbers measure nothing."""
    return _LABEL.fullmatch(snake_case(name)) is not None


def is_time(dim: str) -> bool:
    return re.search(r"(^|_)(times?|date|datetime|timestamp)(_|$)|^t$", snake_case(dim)) is not None


def snake_case(name: str) -> str:
    return "_".join(filter(None, _NEW_WORD.split(name))).lower()


def find_names(wanted: Iterable[str], names: Sequence[str], setting: str, label: str) -> list[str]:
    """Find the `names` that `wanted` means: exactly, else in any case and with * as a wildcard."""
    known = set(names)
    found: list[str] = []
    for word in _rejoined(list(wanted), names):
        matches = [word] if word in known else _matches(word, names)
        if not matches:
            has = f"It has: {listed(names, 20)}." if names else "It has none to choose from."
            raise InputError(
                f"{setting} names {word!r}, which {label} does not have.{suggestion(word, names)} "
                f"{has}"
            )
        found += matches
    return list(dict.fromkeys(found))


def matching_names(wanted: Iterable[str], names: Sequence[str]) -> list[str]:
    """Find names as `find_names` does, but pass over the words that match nothing."""
    words = _rejoined(list(wanted), names)
    return [name for word in words for name in ([word] if word in names else _matches(word, names))]


def _matches(word: str, names: Sequence[str]) -> list[str]:
    pattern = word.casefold().replace("[", "[[]")
    return [name for name in names if fnmatchcase(name.casefold(), pattern)]


def _rejoined(words: list[str], names: Sequence[str]) -> list[str]:
    """Put together again the names, such as "Depth, mm", that a list was split inside of."""
    known = set(names)
    for name in sorted((name for name in names if "," in name), key=len, reverse=True):
        parts = [part.strip().casefold() for part in name.split(",")]
        for start in range(len(words) - len(parts), -1, -1):
            run = words[start : start + len(parts)]
            if [word.casefold() for word in run] == parts and not known.issuperset(run):
                words[start : start + len(parts)] = [name]
    return words
