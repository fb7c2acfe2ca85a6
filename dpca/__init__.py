"""Out-of-core, distributed PCA: `dpca.reduce(source, dest)`, then `dpca.open(dest)`."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from dpca.errors import AccuracyError, DpcaError, DriftError, HeldError, InputError
from dpca.version import __version__

if TYPE_CHECKING:
    from dpca.api import (
        export,
        fit,
        history,
        inspect,
        open,
        plan,
        reconstruct,
        reduce,
        rollback,
        transform,
        unpin,
        verify,
    )
    from dpca.estimator import PCA
    from dpca.flows import run, schedule
    from dpca.flows.demo import demo
    from dpca.loading import load_model
    from dpca.model import Model
    from dpca.result import Result

__all__ = [
    "PCA",
    "AccuracyError",
    "DpcaError",
    "DriftError",
    "HeldError",
    "InputError",
    "Model",
    "Result",
    "__version__",
    "demo",
    "export",
    "fit",
    "history",
    "inspect",
    "load_model",
    "open",
    "plan",
    "reconstruct",
    "reduce",
    "rollback",
    "run",
    "schedule",
    "transform",
    "unpin",
    "verify",
]

_HOMES = {
    "Model": "model",
    "PCA": "estimator",
    "Result": "result",
    "demo": "flows.demo",
    "load_model": "loading",
    "run": "flows",
    "schedule": "flows",
}


def __getattr__(name: str) -> Any:
    # On first use, so that `dpca --help` loads no NumPy and `dpca reduce` no Prefect.
    if name not in __all__:
        raise AttributeError(f"module 'dpca' has no attribute {name!r}")
    return getattr(import_module(f"dpca.{_HOMES.get(name, 'api')}"), name)


def __dir__() -> list[str]:
    return __all__
