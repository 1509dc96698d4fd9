"""Runs a Ray cluster of two nodes until Ctrl-C. `ray start` adds no node to one on loopback."""

import signal

from ray.cluster_utils import Cluster

if __name__ == "__main__":
    size = {"num_cpus": 1, "object_store_memory": 100_000_000}
    cluster = Cluster(initialize_head=True, head_node_args={**size, "include_dashboard": False})
    second = cluster.add_node(**size)
    print(
        f"ready at {cluster.address} with raylet {second.all_processes['raylet'][0].process.pid}.",
        flush=True,
    )
    try:
        signal.pause()
    finally:
        cluster.shutdown()
