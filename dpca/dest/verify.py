"""Reading a version against its checksums."""

from __future__ import annotations

from concurrent.futures import ThreadPoolExecutor

from dpca.dest.destination import Destination
from dpca.dest.manifest import damaged, home_of
from dpca.dest.records import COMMIT
from dpca.dest.version import Version
from dpca.errors import DpcaError, counted, listed
from dpca.fs import Location
from dpca.monitor import monitor


def verify_version(place: Location) -> int:
    """How many files the version has, if every one is whole."""
    if (dest := Destination(place)).drafts.is_committing():
        with dest.held():  # completes the commit of a run that was killed during it
            pass
    result = Version.open(place)
    folder = result.location
    files = result.manifest.files
    faults = []
    with (
        ThreadPoolExecutor(8) as pool,
        monitor().progress("Verifying", len(files), "files") as advance,
    ):
        for name, fault in zip(
            files,
            pool.map(lambda file: damaged(home_of(folder, file[0]), *file), files.items()),
            strict=True,
        ):
            faults += [f"{name} {fault}"] if fault else []
            advance(1)
    strays = result.strays(entry.name for entry in folder.files())
    faults += [f"{name} is not one of its files" for name in strays]
    is_mended = not faults
    if result.version == result.versions[-1] and not faults and not result.is_the_table():
        faults.append(
            f"the log of {result.values_location} lists other files, which the next run mends"
        )
    if (place / COMMIT).entry() and not dest.link_is_current(result.version):
        faults.append(f"{place / 'latest'} is not the link to it, which the next run mends")
    if faults:
        raise DpcaError(
            f"{folder} is damaged in {counted(len(faults), 'place')}: {listed(faults, 20)}. "
            + ("Run the job again." if is_mended else "Restore it, or use a new DEST.")
        )
    result.check_records()
    return len(files)
