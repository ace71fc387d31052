"""A real Dask cluster of one worker, on this machine."""

import contextlib

import pytest


@contextlib.contextmanager
def dask_client():
    distributed = pytest.importorskip("distributed")
    options = {"n_workers": 1, "threads_per_worker": 1, "memory_limit": 0, "host": "127.0.0.1"}
    with (
        distributed.LocalCluster(dashboard_address=None, **options) as cluster,
        cluster.get_client() as client,
    ):
        yield client
