"""Where the kernels run, and how tensors reach them."""

from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import AbstractContextManager
from types import ModuleType

import torch
from torch import Tensor


def spanned_bytes(tensor: Tensor) -> int:
    """From a view's first element to the end of its last."""
    if tensor.is_contiguous():
        return tensor.nbytes
    last = sum((size - 1) * step for size, step in zip(tensor.shape, tensor.stride(), strict=True))
    return (last + 1) * tensor.itemsize


def require_storage(*tensors: Tensor | None) -> None:
    """A sharded or offloaded tensor keeps its shape, and its null address would mean `None`."""
    for tensor in tensors:
        if tensor is not None and tensor.numel() > 0:
            needed = tensor.storage_offset() * tensor.itemsize + spanned_bytes(tensor)
            if (held := tensor.untyped_storage().nbytes()) < needed:
                raise ValueError(
                    f"a tensor of shape {list(tensor.shape)} needs {needed} bytes of storage, "
                    f"got {held}; was its storage freed?"
                )


class Device(ABC):
    def __init__(self, kernels: ModuleType) -> None:
        self.kernels = kernels
        self.types = {
            torch.float32: kernels.FLOAT32,
            torch.bfloat16: kernels.BFLOAT16,
            torch.float16: kernels.FLOAT16,
            torch.uint8: kernels.CODES,
        }

    @abstractmethod
    def _select(self, tensors: list[Tensor]) -> AbstractContextManager[object]: ...

    @abstractmethod
    def _stream_for(self, tensors: list[Tensor]) -> int:
        """The handle of a stream on which all earlier work on these tensors has been queued."""

    def holding(self, *tensors: Tensor | None) -> AbstractContextManager[object]:
        """Checks an op's tensors, and makes their device the current one."""
        require_storage(*tensors)
        return self._select([tensor for tensor in tensors if tensor is not None])

    def launch(self, kernel: Callable[..., None], *arguments: object) -> None:
        """Passes each tensor as its address and `None` as 0, inside tuples too."""
        tensors = []

        def lower(argument: object) -> object:
            if isinstance(argument, Tensor):
                tensors.append(argument)
                return argument.data_ptr()
            if isinstance(argument, tuple):
                return tuple(map(lower, argument))
            return 0 if argument is None else argument

        lowered = [lower(argument) for argument in arguments]
        kernel(self._stream_for(tensors), *lowered)
