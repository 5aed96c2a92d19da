"""Batch inference in Ray Data: compile once, and let each actor unpickle the module.

Needs `pip install 'nox-compiler[ray]'`. It starts a Ray instance of its own, which stays on this machine.
"""

import os
import pickle
import socket
from contextlib import contextmanager

import numpy as np
import torch

import nox

ROWS, FEATURES, MAX_BATCH, ACTORS = 1000, 32, 64, 2


class Classifier:
    """Runs in an actor. The pickle holds the built kernels and the weights, so nothing is compiled here."""

    def __init__(self, pickled):
        self.module = pickle.loads(pickled)

    def __call__(self, batch):
        scores = self.module(features=batch["features"])["scores"].numpy()
        compilations = np.full(len(scores), self.module.stats.compilations)
        return {"id": batch["id"], "scores": scores, "compilations": compilations}


@contextmanager
def local_ray():
    """Ray on the loopback interface, with no dashboard and no usage statistics."""
    # Even with statistics off, Ray asks cloud metadata servers where it runs. A proxy on a port that is reserved here,
    # and that accepts no connection, keeps such requests from being sent.
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        proxy = f"http://127.0.0.1:{closed.getsockname()[1]}"
        for name, value in {"http_proxy": proxy, "https_proxy": proxy, "no_proxy": "127.0.0.1,localhost"}.items():
            os.environ[name] = os.environ[name.upper()] = value
        os.environ["RAY_USAGE_STATS_ENABLED"] = "0"
        os.environ["RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER"] = "0"  # on Linux too, this binds Ray to the loopback address
        import ray  # it reads these settings on import

        ray.init(address="local", num_cpus=ACTORS + 1, include_dashboard=False, object_store_memory=200 << 20)
        try:
            yield ray
        finally:
            ray.shutdown()


def main():
    torch.manual_seed(0)
    first, second, features = torch.randn(64, FEATURES) / 4, torch.randn(10, 64) / 4, torch.randn(ROWS, FEATURES)
    # The domain starts at 1, because the last batch of a block is short.
    with nox.Graph("classifier", domain={"batch": (1, MAX_BATCH)}) as graph:
        hidden = nox.linear(nox.Tensor("features", shape=("batch", FEATURES)), first).relu()
        graph.add_output(nox.linear(hidden, second).softmax(-1), name="scores")
    module = nox.compile(graph, threads=1)  # as many threads as each actor has CPUs

    with local_ray() as ray:
        dataset = ray.data.from_items([{"id": i, "features": row} for i, row in enumerate(features.numpy())])
        scored = dataset.map_batches(
            Classifier,
            fn_constructor_args=(pickle.dumps(module),),
            batch_size=MAX_BATCH,
            compute=ray.data.ActorPoolStrategy(size=ACTORS),
            num_cpus=1,
        )
        rows = sorted(scored.take_all(), key=lambda row: row["id"])

    expected = ((features @ first.T).relu() @ second.T).softmax(-1)
    np.testing.assert_allclose(np.stack([row["scores"] for row in rows]), expected, atol=1e-5)
    print(f"{len(rows)} rows match torch")
    print("compilations in the actors:", max(row["compilations"] for row in rows))


if __name__ == "__main__":
    main()
