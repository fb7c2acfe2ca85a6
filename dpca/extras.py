"""Parts of dpca that are imported only when they are used, and may need an extra."""

from functools import cache
from pkgutil import resolve_name
from typing import Any

from dpca.errors import InputError


@cache
def imported(name: str) -> Any:
    """`module:object` within dpca. Its libraries can take longer to load than a job to run."""
    try:
        return resolve_name(f"dpca.{name}")
    except ModuleNotFoundError as error:
        if (extra := next((word for word in ("delta", "iceberg") if word in name), None)) is None:
            raise
        raise InputError(
            f"{extra.capitalize()} tables need {error.name}, which is not installed. Install dpca "
            f"with its extra: pip install '.[{extra}]'."
        ) from None
