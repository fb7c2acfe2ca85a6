"""Finding the columns that a user named."""

from collections.abc import Iterable, Sequence
from fnmatch import fnmatchcase

from dpca.errors import InputError, listed, suggestion


def find_names(wanted: Iterable[str], names: Sequence[str], flag: str, label: str) -> list[str]:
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
                f"{flag} names {word!r}, which {label} does not have.{suggestion(word, names)} "
                f"{has}"
            )
        found += matches
    return list(dict.fromkeys(found))
