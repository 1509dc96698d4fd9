"""Runs a Ray cluster of two nodes until Ctrl-C. `ray start` adds no node to one on loopback."""

import signal
import time

import ray
from ray.cluster_utils import Cluster

if __name__ == "__main__":
    size = {"num_cpus": 1, "object_store_memory": 100_000_000}
    head = {**size, "include_dashboard": False}
    cluster = Cluster(initialize_head=True, connect=True, head_node_args=head)
    second = cluster.add_node(**size)
    cluster.wait_for_nodes()
    print(
        f"ready at {cluster.address} with raylet {second.all_processes['raylet'][0].process.pid}.",
        flush=True,
    )
    try:
        whole = ray.cluster_resources()["memory"]
        while not 0 < (taken := whole - ray.available_resources().get("memory", 0)) < whole / 2:
            time.sleep(0.1)
        print(f"{taken:.0f} bytes are reserved.", flush=True)
        signal.pause()
    finally:
        cluster.shutdown()
