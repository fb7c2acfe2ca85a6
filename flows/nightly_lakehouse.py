"""Every night: bring a Delta table of scores up to the newest version of its source."""

import sys

from dpca.flows import config_flow, flow


@flow(name="nightly-lakehouse")
def nightly_lakehouse(config: str = "configs/lakehouse.toml") -> str:
    """The table's path, for the flows that query it."""
    return str(config_flow(config).scores_path)


if __name__ == "__main__":
    print(nightly_lakehouse(*sys.argv[1:]))
