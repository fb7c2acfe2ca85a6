"""Several stores in one run. One that fails does not stop the others, but fails the run."""

import sys

from dpca import DpcaError
from dpca.flows import config_flow, flow


@flow(name="many-stores")
def many_stores(configs: list[str]) -> None:
    states = {config: config_flow(config, return_state=True) for config in configs}
    if failed := [config for config, state in states.items() if not state.is_completed()]:
        raise DpcaError(f"{len(failed)} of {len(configs)} stores failed: {', '.join(failed)}")


if __name__ == "__main__":
    many_stores(sys.argv[1:])
