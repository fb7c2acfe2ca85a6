"""The settings in a function's signature and docstring, where `help` and notebooks look."""

from __future__ import annotations

import inspect
import textwrap
from collections.abc import Callable, Collection
from typing import Any, TypeVar

from dpca.options import Options, ReconstructOptions
from dpca.settings import ReadSettings, in_order_of_use

F = TypeVar("F", bound=Callable[..., Any])

_TYPES = Options.__annotations__ | ReconstructOptions.__annotations__


def with_keywords(settings: type[ReadSettings]) -> Callable[[F], F]:
    """Give a function that takes `**options` the `settings` as keywords, with their help."""

    def decorate(function: F) -> F:
        signature = inspect.signature(function)
        parameters = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
        parameters += [
            inspect.Parameter(
                name,
                inspect.Parameter.KEYWORD_ONLY,
                default=None if field.default_factory else field.default,
                annotation=_TYPES[name],
            )
            for name, field in in_order_of_use(settings).items()
        ]
        function.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        function.__doc__ = f"{inspect.getdoc(function)}\n\n{described(settings)}"
        return function

    return decorate


def described(settings: type[ReadSettings], only: Collection[str] = _TYPES) -> str:
    """Give the help for the `settings`, or for `only` some of them."""
    lines = ["Keywords:"]
    for name, field in in_order_of_use(settings).items():
        if name in only:
            text = f"{name}: {' '.join((field.description or '').split())}"
            lines += textwrap.wrap(text, 96, initial_indent=" " * 4, subsequent_indent=" " * 8)
    return "\n".join(lines)
