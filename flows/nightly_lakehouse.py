"""Every night: bring a Delta table of scores up to the newest version of its source."""

import sys

from dpca.flows import config_flow, flow


@flow(name="nightly-lakehouse")
def nightly_lakehouse(config: str = "configs/lakehouse.toml") -> str:
    """Reduce the table, and give the scores' path to the flows that query them."""
    return str(config_flow(config).scores_path)


if __name__ == "__main__":
    print(nightly_lakehouse(*sys.argv[1:]))
