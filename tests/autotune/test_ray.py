"""Compile trials on a real Ray cluster of two nodes on this machine."""

import os
import signal
from contextlib import closing

import pytest
import torch

from tests.autotune.kernels import add_one, covering
from toolkit.autotune.cluster import RayExecutor
from toolkit.autotune.strategies import Exhaustive

# Read when Ray is imported: they keep it on the loopback address, and from reporting its use.
os.environ.update(RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER="0", RAY_USAGE_STATS_ENABLED="0")
ray = pytest.importorskip("ray")


def test_a_node_that_dies_loses_no_trial_and_connecting_follows_ray_address_and_keeps_sigterm(tune, monkeypatch):
    from ray.cluster_utils import Cluster

    node = {"num_cpus": 1, "object_store_memory": 80 << 20, "node_ip_address": "127.0.0.1"}
    cluster = Cluster(initialize_head=True, head_node_args={**node, "include_dashboard": False})
    on_terminate = signal.getsignal(signal.SIGTERM)
    try:
        doomed = [cluster.add_node(**node)]
        ray.init(cluster.address, log_to_driver=False, _node_ip_address="127.0.0.1")
        pending_at_the_kill = []

        class Saboteur(Exhaustive):
            def propose(self, times_us, pending, count):
                if len(times_us) >= 2 and doomed:
                    pending_at_the_kill.extend(pending)
                    cluster.remove_node(doomed.pop(), allow_graceful=False)
                return super().propose(times_us, pending, count)

        x = torch.zeros(4096)
        space = {"BLOCK": [32, 64, 128, 256], "num_warps": [1, 8]}
        tuning = tune(
            add_one, x, x, 4096, grid=covering(4096), space=space, target="h100", executor="ray", strategy=Saboteur
        )
        assert pending_at_the_kill and ray.is_initialized()
        assert list(tuning.trials.status) == ["compiled"] * 8 and (tuning.trials.registers > 0).all()
        ray.shutdown()

        monkeypatch.setenv("RAY_ADDRESS", cluster.address)
        signal.signal(signal.SIGTERM, save_checkpoint := lambda number, frame: None)
        with closing(RayExecutor().start(None)):
            assert ray.get_runtime_context().gcs_address == cluster.address
            assert signal.getsignal(signal.SIGTERM) is save_checkpoint
    finally:
        signal.signal(signal.SIGTERM, on_terminate)
        ray.shutdown()
        cluster.shutdown()
