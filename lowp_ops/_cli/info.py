"""Show versions, the backends, and why any is missing."""

import argparse
import importlib.metadata
import platform

import torch

from lowp_ops import _backends
from lowp_ops._backends.interface import BackendUnavailableError
from lowp_ops._cli.errors import CommandError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    """It takes none."""


def cpu_backend() -> str:
    """The backend that serves CPU tensors. A bad LOWP_* variable becomes a plain message."""
    try:
        name = _backends.name_for("cpu")
    except ValueError as error:
        raise CommandError(error) from error
    return f"{name}, {_backends.load(name).describe()}"


def _installed(distribution: str) -> str:
    try:
        return importlib.metadata.version(distribution)
    except importlib.metadata.PackageNotFoundError:
        return "not installed"


def run(options: argparse.Namespace) -> None:
    print("Versions")
    print(f"  {'Python':<14}{platform.python_version()} on {platform.platform(terse=True)}")
    for distribution in ("lowp-ops", "torch", "transformers", "matplotlib"):
        print(f"  {distribution:<14}{_installed(distribution)}")
    print("Backends")
    for name in _backends.NAMES:
        try:
            status = f"available: {_backends.load(name).describe()}"
        except (BackendUnavailableError, ValueError) as error:
            status = f"MISSING: {error.__cause__ or error}"
        print(f"  {name:<14}{status}")
    print(f"CPU tensors run on {cpu_backend()}, with {torch.get_num_threads()} thread(s).")
    print("This version has no tuned backend for other devices, so they run on reference.")
