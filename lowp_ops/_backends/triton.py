"""Adapter for the Triton kernels in lowp_triton. Importing it fails if they cannot run."""

import torch

from lowp_ops._backends.interface import TRITON_INTERPRETS, BackendUnavailableError

if not (TRITON_INTERPRETS or torch.cuda.is_available()):
    raise BackendUnavailableError(
        "torch finds no CUDA or ROCm device. TRITON_INTERPRET=1 runs the kernels on CPU tensors"
    )
