"""Real processes on gloo over loopback, which run the bodies of tests and are shared among them."""

import atexit
import contextlib
import datetime
import functools
import importlib
import multiprocessing
import multiprocessing.connection
import os
import sys
import tempfile
import traceback
import warnings
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from probes import ROOT

COLLECTIVE_TIMEOUT = datetime.timedelta(seconds=90)  # ranks may compile for different times
_TEST_SECONDS = 400

# Ranks are forked from one server, so these are imported once.
_context = multiprocessing.get_context("forkserver")
_context.set_forkserver_preload(
    [
        "pytest",
        "torch._inductor.compile_fx",
        "torch.distributed.checkpoint.state_dict",
        "transformers.models.llama.modeling_llama",
        "transformers.models.mixtral.modeling_mixtral",
    ]
)


def _serve(rank, size, store, pipe):
    os.environ["GLOO_SOCKET_IFNAME"] = "lo"
    torch.set_num_threads(1)
    dist.init_process_group(
        "gloo", f"file://{store}", COLLECTIVE_TIMEOUT, world_size=size, rank=rank
    )
    while request := pipe.recv():
        module, name, arguments = request
        try:
            torch.manual_seed(0)
            with warnings.catch_warnings():
                warnings.filterwarnings("ignore", "FSDP2-wrapped module .* returned a view")
                warnings.filterwarnings("error", "enable_8bit_all_gather")
                body = getattr(importlib.import_module(module), name)
                getattr(body, "__wrapped__", body)(**arguments)
            pipe.send(None)
        except BaseException:  # a checkpoint's errors are not Exceptions
            pipe.send(f"rank {rank}: {traceback.format_exc()}")


class Ranks:
    def __init__(self, size):
        self._folder = tempfile.TemporaryDirectory()
        self._pipes, self._processes = [], []
        for rank in range(size):
            ours, theirs = _context.Pipe()
            arguments = rank, size, f"{self._folder.name}/store", theirs
            process = _context.Process(target=_serve, args=arguments, daemon=True)
            with mock.patch.object(sys, "path", [*sys.path, str(ROOT)]):
                process.start()
            theirs.close()
            self._pipes.append(ours)
            self._processes.append(process)
        atexit.register(self.close)

    def run(self, function, **arguments):
        for pipe in self._pipes:
            pipe.send((function.__module__, function.__name__, arguments))
        waiting = list(self._pipes)
        while waiting:
            ready = multiprocessing.connection.wait(waiting, _TEST_SECONDS)
            if not ready:
                pytest.fail(f"no rank answered in {_TEST_SECONDS} s")
            for pipe in ready:
                if error := pipe.recv():
                    pytest.fail(error, pytrace=False)
                waiting.remove(pipe)

    def close(self):
        for pipe in self._pipes:
            with contextlib.suppress(OSError):
                pipe.send(None)
        for process in self._processes:
            process.join(2)
            process.kill()
            process.join()
        self._folder.cleanup()


_running = {}


def run_on(size, function, **arguments):
    if size not in _running:
        _running[size] = Ranks(size)
    try:
        _running[size].run(function, **arguments)
    except BaseException:  # the other ranks may be stuck in a collective
        _running.pop(size).close()
        raise


def on_ranks(size):
    def decorate(test):
        @pytest.mark.slow
        @functools.wraps(test)
        def run(**arguments):
            run_on(size, test, **arguments)

        return run

    return decorate


@functools.cache
def mesh(**sizes):
    """A mesh of all ranks. torch would give the groups of its axes a timeout of 30 minutes."""
    ranks = torch.arange(dist.get_world_size()).view(*sizes.values())
    with mock.patch.object(dist.distributed_c10d, "default_pg_timeout", COLLECTIVE_TIMEOUT):
        made = DeviceMesh("cpu", ranks, mesh_dim_names=tuple(sizes))
    for group in made.get_all_groups():
        assert group._get_backend(torch.device("cpu")).options._timeout == COLLECTIVE_TIMEOUT
    return made
