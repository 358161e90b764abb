"""One weight in 8 bits."""

import math
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from lowp_ops._compat import are_transforms_active
from lowp_ops._formats import BY_DTYPE, FORMATS, Format, qhifloat8
from lowp_ops._inference.codes import ARE_PARAMETERS, Codes, as_parameter
from lowp_ops._inference.frozen_products import Convolved, Multiplied, coded_linear
from lowp_ops._inference.settings import Settings as Settings  # where old pickles have it
from lowp_ops._models.states import Part, Sharing, part_of
from lowp_ops._ops import casts, moved
from lowp_ops._ops.frozen_linear import as_rows, frozen_linear
from lowp_ops._quantized.convolution import Convolution
from lowp_ops._training import autocast
from lowp_ops._training.preserve import preserve_fp32_parameters
from lowp_ops._training.transformed import project

MOVED_TAG = b"HiFm"
_SLAB = 1 << 24  # elements

Pair = tuple[Tensor, Tensor]  # codes and their scale


def _in_slabs(function: Callable[..., Pair], *tensors: Tensor) -> Pair:
    """So that a stack of experts never has a float32 copy."""
    step = max(1, _SLAB // max(1, math.prod(tensors[0].shape[1:])))
    if len(tensors[0]) <= step:
        return function(*tensors)
    slabs = zip(*(Tensor.detach(each).split(step) for each in tensors), strict=True)
    codes, scales = zip(*(function(*each) for each in slabs), strict=True)
    return torch.cat(codes), torch.cat(scales)


def move(codes: Tensor, scale: Tensor) -> Pair:
    return _in_slabs(lambda *pair: moved.move(pair[0], pair[1], qhifloat8.target), codes, scale)


def move_back(codes: Tensor, scale: Tensor) -> Pair:
    return _in_slabs(
        lambda *pair: moved.move_back(pair[0], pair[1], qhifloat8.target), codes, scale
    )


class FrozenWeight(nn.Module):
    """Codes [..., out, in] and scales [..., out, groups], whichever way round the floats were.

    It starts with no memory, on the meta device, and as files hold it. For `precision="fp8"`,
    `settle` then moves the codes to e4m3. `float_type` is what the weight reads as, and follows
    the model's casts.

    `smoothing` is [1, in], with more rows only for the groups of a convolution. The input is
    divided by it, and the codes hold the weight times it.
    """

    holds_codes_of_a_layer = True  # so reports count them once, under the layer
    codes: Tensor
    scale: Tensor
    input_scale: Tensor | None
    smoothing: Tensor | None

    def __init__(
        self, shape: torch.Size, float_type: torch.dtype, settings: Settings, input_groups: int = 1
    ) -> None:
        super().__init__()
        self.float_type, self.qtype = float_type, FORMATS[settings.qtype]
        self.activations, self.group_size = settings.activations, settings.group_size
        self.precision = settings.precision
        length = self.qtype.block_size or self.group_size
        groups = 1 if length is None else math.ceil(shape[-1] / length)
        self.codes = torch.empty(
            self.qtype.codes_shape(shape), dtype=self.qtype.dtype, device="meta"
        )
        scale = self.codes.new_empty((*shape[:-1], groups), dtype=torch.float32)
        self.register_buffer("scale", scale)
        is_static = self.activations == "static"
        self.register_buffer("input_scale", scale.new_empty((1, 1)) if is_static else None)
        smoothing = scale.new_empty((input_groups, shape[-1])) if settings.smoothed else None
        self.register_buffer("smoothing", smoothing)

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "codes":
            super().__setattr__(name, value)
        elif ARE_PARAMETERS:
            self._parameters[name] = as_parameter(value)
        else:
            self._buffers[name] = value

    def __getstate__(self) -> dict[str, Any]:
        state: dict[str, Any] = super().__getstate__()
        if self.codes.dtype.is_floating_point and not hasattr(self.codes, "device_mesh"):
            table = "_parameters" if ARE_PARAMETERS else "_buffers"
            bits = Tensor.detach(self.codes).view(torch.int8)  # plain pickle fails on float8
            state |= {table: state[table] | {"codes": bits}, "codes_type": self.codes.dtype}
        return state

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__({"qtype": qhifloat8, "precision": "exact", **state})
        codes: Any = {**self._buffers, **self._parameters}["codes"]
        dtype = vars(self).pop("codes_type", None)
        self.codes = codes if dtype is None else codes.view(dtype)
        (self._buffers if ARE_PARAMETERS else self._parameters).pop("codes", None)
        self._buffers.setdefault("smoothing", None)

    def tensors(self) -> dict[str, Tensor]:
        return {"codes": self.codes, **dict(self.named_buffers())}

    @property
    def settings(self) -> Settings:
        smoothed = self.smoothing is not None
        return Settings(
            self.activations, self.group_size, self.qtype.name, self.precision, smoothed
        )

    @property
    def is_moved(self) -> bool:
        return self.precision == "fp8" and self.codes.dtype != torch.uint8

    @property
    def tag(self) -> bytes:
        """Says how the codes that it now holds are to be read."""
        return MOVED_TAG if self.is_moved else self.qtype.tag

    def quantize(self, weight: Tensor) -> Pair:
        """To nearest, as files hold it."""
        block = [*[1] * (weight.dim() - 1), self.group_size or -1]
        if self.qtype is qhifloat8:
            return qhifloat8.quantize(weight.detach(), block)
        return _in_slabs(lambda slab: casts.quantize(self.qtype, slab, block), weight)

    @torch.inference_mode(False)  # adapters may yet be trained over these
    def settle(self) -> None:
        """Codes that accelerate fetches for each call stay as they are, and are moved then."""
        is_offloaded = self.codes.is_meta and hasattr(self, "_hf_hook")
        if self.precision == "exact" or self.is_moved or is_offloaded:
            return
        codes, scale = move(self.codes, self.scale)
        held = {"_buffers": self._buffers | {"scale": scale}, "_parameters": {}}
        if ARE_PARAMETERS:
            held["_parameters"]["codes"] = as_parameter(codes)
        else:
            held["_buffers"]["codes"] = codes
        vars(self).update(held)  # in one step, which Ctrl-C cannot split

    def dequantize(self) -> Tensor:
        codes: Any = self.codes
        if hasattr(codes, "device_mesh"):  # as bytes, since gloo has no float8
            codes = codes.view(torch.uint8).full_tensor().view(codes.dtype)
        qtype: Format = BY_DTYPE[moved.E4M3] if self.is_moved else self.qtype
        if self.smoothing is None and self.float_type != torch.float64:
            return qtype.dequantize(codes, self.scale, self.float_type)
        values = qtype.dequantize(codes, self.scale, torch.float32)
        if self.smoothing is not None:
            by_group(values, self.smoothing).div_(self.smoothing[:, None])
        return values.to(self.float_type)

    def smoothed(self, x: Tensor, sharing: Sharing) -> Tensor:
        """What is quantized in the place of x."""
        if (factors := self.smoothing) is None:
            return x
        if isinstance(sharing, Convolution):
            factors = factors[:, :: math.prod(sharing.kernel)]
        if x.shape[-1:] != (factors.numel(),):  # one feature would be broadcast
            raise ValueError(
                f"a frozen layer needs an input with {factors.numel()} features, got shape "
                f"{list(x.shape)}"
            )
        return (x / factors.flatten()).to(x.dtype)

    def _for_products(self, codes: Tensor, scale: Tensor) -> Pair:
        if self.precision == "fp8":
            moved.warn_if_no_gain(codes.device)
            if codes.dtype == torch.uint8:
                return move(codes, scale)
        if codes.dtype not in BY_DTYPE:  # FSDP2's mixed precision widens float8, exactly
            codes = codes.to(moved.E4M3 if self.precision == "fp8" else self.qtype.dtype)
        return codes, self.qtype.product_scale(scale, codes.shape)

    def forward(
        self, x: Tensor, bias: Tensor | None, sharing: Sharing = None, part: Part = None
    ) -> Tensor:
        held: Any = self._buffers  # three lookups through nn.Module would cost 2 us
        codes: Any = (self._parameters if ARE_PARAMETERS else held)["codes"]
        scale, input_scale, qtype = held["scale"], held["input_scale"], self.qtype
        if scale.dtype != torch.float32:
            raise TypeError(
                f"a frozen layer's scales must stay float32, and have been cast to {scale.dtype}. "
                "Load the model again; under FSDP1, leave MixedPrecision's buffer_dtype unset"
            )
        if part is not None:
            codes, scale = part_of(codes, part), part_of(scale, part)
        if qtype is not qhifloat8 or self.precision != "exact":
            codes, scale = self._for_products(codes, scale)
        if held["smoothing"] is not None:
            x = self.smoothed(x, sharing)
        mode, dtype = self.activations, autocast.cast_to(x)
        if isinstance(sharing, Convolution):
            convolved = Convolved(qtype.name, mode, dtype or x.dtype, sharing)
            if not torch.is_grad_enabled():
                return convolved.output(x, codes, bias, scale, input_scale)
            return project(x, codes, bias, None, scale, input_scale, convolved)
        group_list, kind = sharing or (None, 0)
        if not torch.is_grad_enabled() or not (
            x.requires_grad or (bias is not None and bias.requires_grad) or are_transforms_active()
        ):
            if qtype is qhifloat8:
                return frozen_linear(
                    x, codes, scale, input_scale, bias, mode, dtype, group_list, kind
                )
            return coded_linear(
                qtype, x, codes, scale, input_scale, bias, mode, dtype, group_list, kind
            )
        rows, products = as_rows(x, group_list), Multiplied(qtype.name, mode, dtype, kind)
        out = project(rows, codes, bias, group_list, scale, input_scale, products)
        return out if x.dim() == 2 else out.view(*x.shape[:-1], out.shape[1])

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Any:
        self.float_type = fn(self.scale.new_empty(0, dtype=self.float_type)).dtype
        super()._apply(preserve_fp32_parameters(self, fn, self.tensors()), recurse)
        self.codes = self.codes  # a move to or from the meta device makes a plain parameter
        return self

    def _save_to_state_dict(self, state: dict[str, Any], prefix: str, keep_vars: bool) -> None:
        super()._save_to_state_dict(state, prefix, keep_vars)
        if isinstance(self.codes, Codes) and not keep_vars:
            state[f"{prefix}codes"] = Tensor.detach(self.codes)
        if (metadata := getattr(state, "_metadata", {}).get(prefix[:-1])) is not None:
            metadata["float_type"] = self.float_type

    def _load_from_state_dict(self, state: dict[str, Any], prefix: str, *rest: Any) -> None:
        metadata, errors = rest[0], rest[-1]
        if metadata.get("assign_to_params_buffers"):
            self.float_type = metadata.get("float_type", self.float_type)
        if f"{prefix}codes" in state and (f"{prefix}smoothing" in state) != self.settings.smoothed:
            errors.append(
                f"{prefix}codes needs a layer frozen with smooth={self.smoothing is None}"
            )
            return
        for name, buffer in self.tensors().items():
            given = state.get(prefix + name, buffer)
            if given.dtype != buffer.dtype:  # copying would hide that bits have been lost
                errors.append(f"{prefix}{name} must be {buffer.dtype}, got {given.dtype}")
                return
        super()._load_from_state_dict(state, prefix, *rest)

    def extra_repr(self) -> str:
        usual = Settings._field_defaults
        shown = (each for each in self.settings._asdict().items() if each not in usual.items())
        return ", ".join([str(list(self.codes.shape)), *(f"{k}={v!r}" for k, v in shown)])


def by_group(weight: Tensor, smoothing: Tensor) -> Tensor:
    """A view of the weight against which `smoothing[:, None]` broadcasts."""
    *stack, rows, width = weight.shape
    return weight.view(*stack, len(smoothing), rows // len(smoothing), width)
