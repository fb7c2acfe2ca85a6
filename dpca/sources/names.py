"""Finding the columns that a user named, and what a name says of its column."""

import re
from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from dpca.errors import InputError, listed, suggestion

MOST_NAMED_ROWS = 100
"""In a table of so few rows, text that tells them apart is their names."""

# Both are matched against a name in snake case. The manual lists them.
_IDENTIFIER = re.compile(
    r"(.*_)?(ids?|uuid)|id_.*|(user|account|customer|item|row)id"
    r"|index|idx|(index_)?level_0|index_level_\d+|null_dask_index|unnamed(_\d+)+"
    r"|row_?(nr|no|num|number)"
)
_LABEL = re.compile(
    r"labels?|target|class|year|month|day|(.*_)?(date|timestamp|ts)|zip|(zip|post|postal)_?code"
)
_NEW_WORD = re.compile(r"[\W_]+|(?<=[a-z\d])(?=[A-Z])|(?<=[A-Z])(?=[A-Z][a-z])(?!Ds\b)")


def is_identifier(name: str) -> bool:
    return name in ("", "...1") or _IDENTIFIER.fullmatch(_snake_case(name)) is not None


def is_label(name: str) -> bool:
    """Whether it names a class, a date or a place: a number that measures nothing."""
    return _LABEL.fullmatch(_snake_case(name)) is not None


def is_time(dim: str) -> bool:
    return (
        re.search(r"(^|_)(times?|date|datetime|timestamp)(_|$)|^t$", _snake_case(dim)) is not None
    )


def _snake_case(name: str) -> str:
    return "_".join(filter(None, _NEW_WORD.split(name))).lower()


def find_names(wanted: Iterable[str], names: Sequence[str], setting: str, label: str) -> list[str]:
    """The `names` that `wanted` means: exactly, else in any case and with * as a wildcard."""
    known = set(names)
    found: list[str] = []
    for word in wanted:
        pattern = word.casefold().replace("[", "[[]")
        matches = (
            [word] if word in known else [n for n in names if fnmatchcase(n.casefold(), pattern)]
        )
        if not matches:
            has = f"It has: {listed(names, 20)}." if names else "It has none to choose from."
            raise InputError(
                f"{setting} names {word!r}, which {label} does not have.{suggestion(word, names)} "
                f"{has}"
            )
        found += matches
    return list(dict.fromkeys(found))
