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


def verify_version(location: Location) -> int:
    """Count the files of the version at `location`, or fail unless every one is whole."""
    dest = Destination(location)
    if dest.is_committing():
        with dest.held():  # this completes the commit of a run that was killed during it
            pass
    version = Version.open(location)
    folder = version.location
    faults = _damaged_files(version)
    strays = version.format.strays(version, (entry.name for entry in folder.files()))
    faults += [f"{name} is not one of its files" for name in strays]
    advice = "Restore it, or use a new DEST." if faults else "Run the job again."

    is_current = version.version == version.versions[-1]
    if is_current and not faults and not version.format.is_live(version):
        faults.append(
            f"the log of {version.values_location} lists other files, which the next run mends"
        )
    if (location / COMMIT).entry() and not dest.link_is_current(version.version):
        faults.append(f"{location / 'latest'} is not the link to it, which the next run mends")
    if faults:
        count = counted(len(faults), "place")
        raise DpcaError(f"{folder} is damaged in {count}: {listed(faults, 20)}. {advice}")
    version.check_records()
    return len(version.manifest.files)


def _damaged_files(version: Version) -> list[str]:
    """Say what is wrong with each file that does not match the manifest."""
    files = version.manifest.files

    def fault_of(name: str) -> str | None:
        return damaged(home_of(version.location, name), name, files[name])

    faults = []
    progress = monitor().progress("Verifying", len(files), "files")
    with ThreadPoolExecutor(8) as pool, progress as advance:
        for name, fault in zip(files, pool.map(fault_of, files), strict=True):
            if fault:
                faults.append(f"{name} {fault}")
            advance(1)
    return faults
