"""The demo: scikit-learn's handwritten digits, reduced through a Prefect flow."""

from __future__ import annotations

from pathlib import Path
from typing import Unpack

from dpca.errors import InputError, listed
from dpca.flows import run
from dpca.fs import Address, locate
from dpca.keywords import with_keywords
from dpca.options import Options
from dpca.result import Result
from dpca.settings import Settings

_CONFIG = """\
# Paths are relative to this file. Run it with: dpca run dpca.toml
source = "digits.zarr"
dest = "reduced"
threshold = 0.9
"""
_OWN = {"digits.zarr", ".digits.zarr", "dpca.toml", "reduced", ".DS_Store"}


@with_keywords(Settings)
def demo(dest: Address = "dpca-demo", **options: Unpack[Options]) -> Result:
    """Reduce scikit-learn's handwritten digits through a Prefect flow.

    Args:
        dest: The folder in which the digits and a config are written, unless they are there.

    Example:
        >>> dpca.demo(threshold=0.95).plot.scores()
    """
    folder = locate(dest)
    entry = None if folder.is_remote else folder.entry()
    if folder.is_remote or (entry and not entry.is_folder):
        raise InputError(f"The demo needs a folder on this machine, and {folder} is not one.")
    names = {child.name for child in folder.children()}
    if others := sorted(name for name in names - _OWN if not name.startswith("._")):
        raise InputError(
            f"{folder} holds other files: {listed(others, 5)}. Give a new or empty folder."
        )
    if "dpca.toml" not in names:
        (folder / "dpca.toml").write(_CONFIG.encode())
    if "digits.zarr" not in names:
        write_digits(Path(folder.path, ".digits.zarr"))
        (folder / ".digits.zarr").move_to(folder / "digits.zarr")
    return run(Path(folder.label, "dpca.toml"), **options)


def write_digits(path: Path) -> None:
    """Write a Zarr group with 1,797 images of 8 x 8 pixels, and the digit that each shows."""
    import zarr
    from sklearn.datasets import load_digits

    digits = load_digits()
    group = zarr.create_group(path, overwrite=True)
    group.create_array(
        "pixels", data=digits.images, chunks=(256, 8, 8), dimension_names=("image", "y", "x")
    )
    group.create_array("digit", data=digits.target, chunks=(256,), dimension_names=("image",))
