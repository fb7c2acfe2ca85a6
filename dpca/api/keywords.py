"""Keywords made from the settings, so that `help` and a notebook's completion show them."""

from __future__ import annotations

import inspect
import textwrap
from collections.abc import Callable
from typing import Any, TypeVar

from dpca.settings import ReadSettings, in_order_of_use

F = TypeVar("F", bound=Callable[..., Any])


def with_keywords(settings: type[ReadSettings]) -> Callable[[F], F]:
    """For a function that takes `**options`."""

    def decorate(function: F) -> F:
        signature, lines = inspect.signature(function), [inspect.getdoc(function), "", "Keywords:"]
        parameters = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
        for name, field in in_order_of_use(settings).items():
            default, kind = (
                field.get_default(call_default_factory=True),
                inspect.Parameter.KEYWORD_ONLY,
            )
            parameters.append(
                inspect.Parameter(name, kind, default=default, annotation=field.annotation)
            )
            text = f"{name}: {' '.join((field.description or '').split())}"
            lines += textwrap.wrap(text, 96, initial_indent=" " * 4, subsequent_indent=" " * 8)
        function.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        function.__doc__ = "\n".join(map(str, lines))
        return function

    return decorate
