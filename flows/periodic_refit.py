"""Now and then: fit anew on all the rows, and publish a new version."""

import sys

from dpca.flows import config_flow, flow


@flow(name="periodic-refit")
def periodic_refit(config: str = "configs/nightly.toml") -> str:
    return str(config_flow(config, {"refit": "always", "fail_on_drift": False}).path)


if __name__ == "__main__":
    print(periodic_refit(*sys.argv[1:]))
