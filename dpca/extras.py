"""Libraries that only an extra installs."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager

from dpca.errors import InputError


@contextmanager
def needs_extra(extra: str, purpose: str) -> Iterator[None]:
    """Say which `extra` brings the library that `purpose` needs, if an import within fails.

    Example:
        >>> with needs_extra("export", "ONNX files"):
        ...     from dpca.model.export import onnx
    """
    try:
        yield
    except ModuleNotFoundError as error:
        raise InputError(
            f"{purpose} need {error.name}, which is not installed. Install dpca with its extra: "
            f"pip install '.[{extra}]'."
        ) from None
