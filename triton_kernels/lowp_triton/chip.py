"""What tile choice needs to know about a device."""

import functools
from typing import NamedTuple

import torch
import triton


class Chip(NamedTuple):
    processors: int
    shared_memory: int  # bytes that one program may use
    descriptors: bool  # whether hardware copies whole tiles: sm_90 and later


# The interpreter takes an H100's paths. With few processors, small products still loop and split.
INTERPRETED = Chip(processors=4, shared_memory=227 * 1024, descriptors=True)


@functools.cache
def chip_of(device: torch.device) -> Chip:
    """The device must be the current one."""
    if triton.knobs.runtime.interpret:
        return INTERPRETED
    driver = triton.runtime.driver.active
    target = driver.get_current_target()
    properties = driver.utils.get_device_properties(device.index)
    return Chip(
        properties["multiprocessor_count"],
        properties["max_shared_mem"],
        target.backend == "cuda" and target.arch >= 90,
    )
