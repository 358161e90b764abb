"""Triton decides at import whether it interprets, so each folder here suits one kind of process."""

from case_table import TARGETS

_FOLDERS = {"triton-interpreted": {"kernels", "interpreter"}, "triton-gpu": {"kernels", "device"}}
_wanted = set().union(*(_FOLDERS.get(target, ()) for target in TARGETS)) or {"offline"}

collect_ignore = list({"offline", "kernels", "interpreter", "device"} - _wanted)
