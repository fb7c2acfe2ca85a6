"""Every night: append the new rows' scores, unless those rows have drifted."""

import sys

from dpca.flows import config_flow, flow


@flow(name="nightly-append")
def nightly_append(config: str = "configs/nightly.toml") -> str:
    return str(config_flow(config, {"refit": "never", "hold_on_drift": True}).path)


if __name__ == "__main__":
    print(nightly_append(*sys.argv[1:]))
