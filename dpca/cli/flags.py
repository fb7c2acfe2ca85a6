"""Flags made from the settings, so that each option is defined once."""

from __future__ import annotations

import inspect
import re
from collections.abc import Callable
from typing import Annotated, Any, Literal, TypeVar, get_args, get_origin

from cyclopts import Group, Parameter
from pydantic.fields import FieldInfo

from dpca.settings import (
    USUAL,
    FitSettings,
    ReadSettings,
    ReconstructSettings,
    Settings,
    in_order_of_use,
)

F = TypeVar("F", bound=Callable[..., None])

_GROUPS = {
    name: Group(name, sort_key=position)
    for position, name in enumerate(["Most used", "Model", "Source", "Results", "Resources"])
}
_RESOURCES = ("memory", "workers", "scheduler", "cluster_timeout")
_NAMES = [*Settings.model_fields, *ReconstructSettings.model_fields]
_NAMES += ["cron", "interval", "last", "model", "table", "to"]
_KEYWORD = re.compile(rf"`({'|'.join(_NAMES)})(?:=([^`]+))?`")


def as_flags(text: str) -> str:
    """Spell the keywords in a message as flags, such as `missing='drop'` as --missing drop."""

    def flag(match: re.Match[str]) -> str:
        name = match[1].replace("_", "-")
        value = match[2]
        if value == "False":
            return f"--no-{name}"
        if value in (None, "True"):
            return f"--{name}"
        needs_no_quotes = re.fullmatch(r"'[\w.,/:-]+'", value)
        return f"--{name} {value[1:-1] if needs_no_quotes else value}"

    return _KEYWORD.sub(flag, text)


def with_flags(settings: type[ReadSettings]) -> Callable[[F], F]:
    """Give a command that takes `**options` a flag for each setting.

    The flags are plain text, which the settings then check as they would a TOML key.
    """

    def decorate(command: F) -> F:
        signature = inspect.signature(command, eval_str=True)
        own = [p for p in signature.parameters.values() if p.kind is not p.VAR_KEYWORD]
        # Credentials do not belong on a command line, where every user of the machine sees them.
        fields = {n: f for n, f in in_order_of_use(settings).items() if n != "storage_options"}
        parameters = [*own, *(_flag(name, field) for name, field in fields.items())]
        command.__signature__ = signature.replace(parameters=parameters)  # type: ignore[attr-defined]
        command.__annotations__ = {p.name: p.annotation for p in parameters}
        return command

    return decorate


def _flag(name: str, field: FieldInfo) -> inspect.Parameter:
    kinds = get_args(field.annotation) or (field.annotation,)
    is_switch = bool in kinds
    text = field.description or ""
    if get_origin(field.annotation) is Literal:
        text += f" One of {', '.join(kinds)}."
    if field.default is not None and not is_switch:
        text += f" By default {field.default}."
    flag = Parameter(
        help=text,
        group=_GROUPS[_group(name)],
        show_default=False,
        metavar=None if is_switch else name.rpartition("_")[2].upper(),
    )
    annotation: Any = Annotated[bool | None, flag] if is_switch else Annotated[str | None, flag]
    return inspect.Parameter(
        name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=annotation
    )


def _group(name: str) -> str:
    if name in USUAL:
        return "Most used"
    if name in _RESOURCES:
        return "Resources"
    if name in ReadSettings.model_fields:
        return "Source"
    return "Model" if name in FitSettings.model_fields else "Results"
