"""The job on a Dask cluster that the flow starts. Any cluster's Client works the same way."""

import sys

from distributed import Client, LocalCluster

from dpca.flows import config_flow, flow


@flow(name="on-cluster")
def on_cluster(config: str = "configs/array.toml", workers: int = 2) -> str:
    # Put a KubeCluster, a SLURMCluster or a Gateway cluster here.
    cluster = LocalCluster(
        n_workers=workers, threads_per_worker=1, host="127.0.0.1", dashboard_address="127.0.0.1:0"
    )
    with cluster, Client(cluster):
        return str(config_flow(config).path)


if __name__ == "__main__":
    print(on_cluster(*sys.argv[1:2]))
