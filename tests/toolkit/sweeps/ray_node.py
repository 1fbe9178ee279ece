"""One node of a Ray cluster that contacts nothing beyond loopback: `python ray_node.py TEMP_DIR [HEAD_ADDRESS]`.

It prints the head's address once it is up, and ends with its processes when its standard input closes.
"""

import os
import secrets
import sys

# For every process of the cluster, and for its driver.
QUIET = {
    "RAY_USAGE_STATS_ENABLED": "0",
    # Otherwise Ray finds the machine's address by a route lookup to 8.8.8.8, even when it is given 127.0.0.1.
    "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0",
    "RAY_AUTH_MODE": "token",
    "RAY_AUTH_TOKEN": secrets.token_hex(32),
}


def main(temp_dir, head=None):
    from ray._private.node import Node
    from ray._private.parameter import RayParams

    class QuietNode(Node):
        def start_api_server(self, **_):
            """With the dashboard and statistics off, this server would still probe the clouds' metadata addresses."""

    settings = {"_system_config": {"health_check_period_ms": 500, "health_check_initial_delay_ms": 0}}
    parameters = RayParams(
        node_ip_address="127.0.0.1",
        num_cpus=1,
        num_gpus=0,
        resources={"TPU": 0},  # a TPU's details also come from a metadata address
        object_store_memory=80 * 2**20,
        include_dashboard=False,
        include_log_monitor=False,
        no_monitor=True,
        temp_dir=temp_dir,
        node_manager_port=0,
        min_worker_port=0,
        max_worker_port=0,
        dashboard_agent_listen_port=0,
        **{"gcs_address": head} if head else settings,
    )
    node = QuietNode(parameters, head=head is None, shutdown_at_exit=False, spawn_reaper=False)
    if port := os.environ.get("RECALL_TEST_CLIENT_PORT"):  # what `ray start --head` serves at 10001
        from ray.util.client.server import server

        _running = server.serve("127.0.0.1", int(port), server.create_ray_handler(node.gcs_address, None))
    print(node.gcs_address, flush=True)
    sys.stdin.read()
    node.kill_all_processes(check_alive=False, allow_graceful=False, wait=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
