"""HiFloat8 kernels in Triton. lowp_ops checks the arguments, allocates the results and calls these.

Every function queues its kernels on the current device and stream, and reads no tensor on the host.
The package is private to lowp_ops, and its names may change in any release.
"""

import triton

from lowp_triton.amax import amax
from lowp_triton.dequantize import dequantize
from lowp_triton.encode import encode
from lowp_triton.matmul import grouped_matmul, matmul
from lowp_triton.quantize import quantize

__all__ = ["amax", "dequantize", "encode", "grouped_matmul", "matmul", "quantize"]

if triton.knobs.runtime.interpret:
    from lowp_triton import interpreter

    interpreter.correct()
