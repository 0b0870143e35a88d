"""Real processes that run a test's function as the ranks of one process group."""

import gc
import multiprocessing
import os
import pickle
import socket
import tempfile
import time
from datetime import timedelta

import pytest
import torch
import torch.distributed as dist

LOOPBACK = dict.fromkeys(["GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"], socket.if_indextoname(1))
TIMEOUT = 240  # seconds for one job: a hang fails its test, and the next test gets new processes


def _join(rank, size, transport, store):
    gc.freeze()  # a collection would visit all that the libraries have made, and copy its pages
    os.environ.update(LOOPBACK)
    torch.set_num_threads(1)
    if transport != "gloo":
        torch.accelerator.set_device_index(rank)
    dist.init_process_group(
        transport, f"file://{store}", timedelta(seconds=TIMEOUT), world_size=size, rank=rank
    )


def _call(function, arguments, options):
    torch.manual_seed(0)
    try:
        return pickle.dumps(function(*arguments, **options))  # by value: torch would share a tensor's memory
    except pytest.fail.Exception as failure:  # not an `Exception`, so it would end the worker and hang
        raise AssertionError(str(failure)) from failure


class Ranks:
    """`ranks(size, function, ...)` gives each rank's result. The processes stay for later calls."""

    def __init__(self, *preload):
        self.context = multiprocessing.get_context("forkserver")  # so that torch is imported only once
        if torch.cuda.is_available():  # the test modules may start CUDA, which does not survive a fork
            preload = ()
        self.context.set_forkserver_preload(["moe_kernels.modules", "torch.distributed.checkpoint", *preload])
        self.folder, self.worlds = tempfile.TemporaryDirectory(), {}

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.stop()
        self.folder.cleanup()

    def __call__(self, size, function, *arguments, transport="gloo", **options):
        if (size, transport) not in self.worlds:
            store = os.path.join(tempfile.mkdtemp(dir=self.folder.name), "store")
            pools = self.worlds[size, transport] = [self.context.Pool(1) for _ in range(size)]
            self._gather(
                [pool.apply_async(_join, (i, size, transport, store)) for i, pool in enumerate(pools)]
            )
        jobs = [
            pool.apply_async(_call, (function, arguments, options)) for pool in self.worlds[size, transport]
        ]
        return [pickle.loads(result) for result in self._gather(jobs)]

    def _gather(self, jobs):
        deadline = time.monotonic() + TIMEOUT
        try:
            while len(results := [job.get() for job in jobs if job.ready()]) < len(jobs):
                assert time.monotonic() < deadline, "the ranks hang"
                time.sleep(0.02)
        except BaseException:
            self.stop()
            raise
        return results

    def stop(self):
        while self.worlds:
            for pool in self.worlds.popitem()[1]:
                pool.terminate()
