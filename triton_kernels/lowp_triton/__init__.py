"""HiFloat8 kernels in Triton."""
