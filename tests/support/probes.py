"""Ways to watch the package from outside."""

import collections
import contextlib
import inspect
import os
import subprocess
import sys
from pathlib import Path

import torch
from torch.utils._python_dispatch import TorchDispatchMode

ROOT = Path(__file__).parents[2]


class OpCalls(TorchDispatchMode):
    """Counts the ops that really reach the dispatcher, by name."""

    def __init__(self):
        super().__init__()
        self.count = collections.Counter()

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        self.count[op.overloadpacket.__name__] += 1
        return op(*args, **(kwargs or {}))


class WideMatmul(TorchDispatchMode):
    """Multiplies in float32 and rounds once, as bf16 kernels do. Many processors have none."""

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        if op is torch.ops.aten.mm.default:
            return op(*(each.float() for each in args)).to(args[0].dtype)
        return op(*args, **(kwargs or {}))


@contextlib.contextmanager
def saved_tensors():
    seen = []

    def pack(tensor):
        seen.append(tensor)
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(pack, lambda tensor: tensor):
        yield seen


@contextlib.contextmanager
def threads(count):
    previous = torch.get_num_threads()
    torch.set_num_threads(count)
    try:
        yield
    finally:
        torch.set_num_threads(previous)


def run(*command, cwd=None, check=True, **variables):
    environment = {k: v for k, v in os.environ.items() if not k.startswith("LOWP_")} | variables
    result = subprocess.run(
        list(map(str, command)), cwd=cwd, env=environment, capture_output=True, text=True
    )
    assert not check or result.returncode == 0, result.stdout[-3000:] + result.stderr[-3000:]
    return result


def run_python(code, **options):
    return run(sys.executable, "-c", code, **options)


def for_installed_transformers(example):
    """The manual passes `cache=`, and says that older releases call it `past_key_values=`."""
    if "cache=cache" not in example:
        return example
    from transformers import LlamaModel

    is_new = "cache" in inspect.signature(LlamaModel.forward).parameters
    return example if is_new else example.replace("cache=cache", "past_key_values=cache")
