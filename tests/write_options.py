"""Writes dpca/options.py from the settings. Run it after changing one: `make options`."""

import re
import textwrap
from pathlib import Path

from dpca import settings

FILE = Path(settings.__file__).with_name("options.py")
HEAD = '''"""The settings as keywords for editors. `make options` writes this file."""

from collections.abc import Iterable, Mapping
from typing import Any, Literal, TypedDict
'''
BASES = {
    "Read": [],
    "Fit": ["Read"],
    "Transform": ["Read"],
    "Reconstruct": ["Read"],
    "": ["Fit", "Transform"],
}
# What may be given, where that is more than what is kept.
GIVEN = {
    "sample_dim": "str | int | None",
    "weights": "str | int | None",
    "variable": "str | Iterable[str] | None",
    "memory": "str | int | None",
    "storage_options": "Mapping[str, Any] | None",
    **dict.fromkeys(["dtype", "mask", "feature_weights"], "Any"),
}


def hint(name, annotation):
    text = getattr(annotation, "__name__", "") if isinstance(annotation, type) else str(annotation)
    text = re.sub(r"^Optional\[(.*)\]$", r"\1 | None", text.replace("typing.", ""))
    text = text.replace("tuple[str, ...]", "str | Iterable[str | int]").replace("'", '"')
    return GIVEN.get(name, text)


def source():
    def fields(stem):
        return settings.in_order_of_use(getattr(settings, f"{stem}Settings"))

    lines = [HEAD]
    for stem, bases in BASES.items():
        parents = ", ".join(f"{base}Options" for base in bases) or "TypedDict"
        lines += ["", f"class {stem}Options({parents}, total=False):"]
        for name, field in fields(stem).items():
            if not any(name in fields(base) for base in bases):
                text = f'"""{" ".join(field.description.split())}"""'
                lines.append(f"    {name}: {hint(name, field.annotation)}")
                lines += textwrap.wrap(text, 100, initial_indent="    ", subsequent_indent="    ")
        lines.append("")
    return "\n".join(lines)


if __name__ == "__main__":
    FILE.write_text(source())
