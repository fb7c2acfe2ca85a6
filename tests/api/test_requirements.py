"""What is declared is what is needed."""

import ast
import re
import sys
import tomllib
from importlib.metadata import packages_distributions

import google_crc32c
from helpers import ROOT


def test_whatever_is_imported_is_declared():
    imported = set()
    for file in (ROOT / "dpca").rglob("*.py"):
        for node in ast.walk(ast.parse(file.read_text())):
            if isinstance(node, ast.Import):
                imported |= {alias.name.partition(".")[0] for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                imported.add(node.module.partition(".")[0])
    project = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]
    extras = project["optional-dependencies"]
    lines = set(project["dependencies"]).union(*extras.values()) - {
        *extras["test"],
        *extras["oracles"],
    }
    declared = {re.match(r"[\w-]+", line)[0] for line in lines} | {"distributed"}  # Dask's extra
    providers = packages_distributions()
    for module in imported - sys.stdlib_module_names - {"dpca"}:
        names = {name.lower().replace("_", "-") for name in providers.get(module, [module])}
        assert names & declared, module


def test_checksums_are_compiled():
    assert google_crc32c.implementation == "c"  # the fallback manages 1 MB/s
