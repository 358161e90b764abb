"""Compare a backend's results with those of the reference backend."""

import argparse
import contextlib
import warnings

import torch

from lowp_ops import __version__, _backends, _check
from lowp_ops._backends.interface import TRITON_INTERPRETS
from lowp_ops._cli.errors import CommandError


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument(
        "--device",
        help="cpu, cuda, cuda:1, npu, ... (default: the accelerator if the backend takes it)",
    )
    parser.add_argument(
        "--backend", choices=_backends.NAMES, help="(default: the one that serves the device)"
    )


def _device(name: str) -> torch.device:
    try:
        device = torch.device(name)
        torch.ones(1, device=device).cpu()
    except Exception as error:  # torch raises many types for a device that it lacks
        reason = str(error).strip().splitlines()[0]
        raise CommandError(f"the device {name!r} is not usable here: {reason}") from error
    return device


def _backend_for(device_type: str, forced: str | None) -> str:
    """Raises a ValueError if a forced backend does not take the device."""
    with _backends.use_backend(forced) if forced else contextlib.nullcontext():
        return _backends.name_for(device_type)


def _default_device(backend: str | None) -> str:
    accelerator = torch.accelerator.current_accelerator(check_available=True)
    if accelerator is not None:
        with contextlib.suppress(ValueError):
            _backend_for(accelerator.type, backend)
            return str(accelerator.type)
    return "cpu"


def _subject(options: argparse.Namespace) -> _check.Subject:
    try:
        # A pass on the stand-in for a missing backend would prove nothing about that backend.
        with warnings.catch_warnings():
            warnings.filterwarnings("error", "lowp_ops is running on its slow", RuntimeWarning)
            device = _device(options.device or _default_device(options.backend))
            return _check.Subject(_backend_for(device.type, options.backend), device)
    except (ValueError, RuntimeWarning) as error:
        raise CommandError(error) from error


def run(options: argparse.Namespace) -> None:
    subject = _subject(options)
    backend = subject.backend
    simulated = backend.endswith("-model") or (backend == "triton" and TRITON_INTERPRETS)
    every = _check.cases_for(subject)
    cases = [case for case in every if not (simulated and case.large)]

    print(f"lowp-ops {__version__}, torch {torch.__version__}")
    print(f"Backend {backend} on {subject.device}: {_backends.load(backend).describe()}\n")
    print(f"{'op':<16}{'case':<48}{'seconds':>8}  result")
    failed = 0
    for case, seconds, failure in _check.run(subject, cases):
        verdict = "ok" if failure is None else f"FAILED\n    {failure}"
        print(f"{case.op:<16}{case.name:<48}{seconds:8.2f}  {verdict}", flush=True)
        failed += failure is not None
    print(f"\n{len(cases) - failed} of {len(cases)} cases passed.")
    if len(cases) < len(every):
        print(f"{len(every) - len(cases)} large cases were left out: this backend is simulated.")
    if failed:
        raise CommandError(f"{failed} of {len(cases)} cases failed on the {backend!r} backend")
