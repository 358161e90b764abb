"""The other 8-bit libraries, each called the way that it documents or runs fastest."""

import functools
from collections.abc import Iterable

import en_dtypes
import numpy as np
import torch
from optimum import quanto
from torch import Tensor, nn
from torch.nn import functional

import cases
import machine
from inputs import float_types, linear_layer, rotated, short_name
from measure import Case

E4M3 = torch.float8_e4m3fn
QUANTO_TYPES = {"quanto qint8": quanto.qint8, "quanto qfloat8": quanto.qfloat8}


def compiled(function):
    """Specialised on shapes. With `fullgraph`, a failure raises and never runs eagerly."""
    return torch.compile(function, fullgraph=True, dynamic=False)


def float8_quantize(x: Tensor, dims: tuple[int, ...] = (1,)) -> tuple[Tensor, Tensor]:
    scale = x.abs().amax(dims, keepdim=True).float() / torch.finfo(E4M3).max
    return (x / scale).to(E4M3), scale


def _float8_dequantize(stored: tuple[Tensor, Tensor]) -> Tensor:
    return (stored[0].float() * stored[1]).bfloat16()


def _quanto_quantize(x: Tensor, qtype: quanto.qtype) -> Tensor:
    return quanto.quantize_weight(x, qtype, 0, quanto.AbsmaxOptimizer()(x, qtype, 0))


def _en_dtypes_quantize(x: Tensor) -> tuple[np.ndarray, Tensor]:
    scale = x.abs().amax(1, keepdim=True).float() / 15
    return (x / scale).numpy().astype(en_dtypes.hifloat8), scale


def _en_dtypes_dequantize(stored: tuple[np.ndarray, Tensor]) -> Tensor:
    return torch.from_numpy(stored[0].astype(np.float32)).mul_(stored[1]).bfloat16()


# From a bf16 matrix to 8 bits with a scale for each row, and back.
CODECS = {
    "float8": (float8_quantize, _float8_dequantize),
    "float8, compiled": (compiled(float8_quantize), compiled(_float8_dequantize)),
    **{
        name: (functools.partial(_quanto_quantize, qtype=qtype), lambda stored: stored.dequantize())
        for name, qtype in QUANTO_TYPES.items()
    },
    "en_dtypes": (_en_dtypes_quantize, _en_dtypes_dequantize),
}


class _Layer(nn.Module):
    def __init__(self, product, codes: Tensor, scale: Tensor) -> None:
        super().__init__()
        self.product, self.codes, self.scale = product, nn.Buffer(codes), nn.Buffer(scale)

    def forward(self, x: Tensor) -> Tensor:
        return self.product(x, self.codes, self.scale)


def _scaled_mm(x: Tensor, codes: Tensor, scale: Tensor) -> Tensor:
    x_codes, x_scale = float8_quantize(x, (0, 1))
    return torch._scaled_mm(x_codes, codes.t(), x_scale, scale, out_dtype=x.dtype)


def _float8_product(x: Tensor, codes: Tensor, scale: Tensor) -> Tensor:
    if len(x) == 1 and torch.compiler.is_compiling():  # a sum fuses with the cast, and mm does not
        return ((x.float() * codes.float()).sum(1) * scale.t()).to(x.dtype)
    return (functional.linear(x, codes.to(x.dtype)) * scale.t()).to(x.dtype)


class _CompiledFloat8Product:
    """An object, since the function itself cannot be pickled with a layer."""

    __call__ = staticmethod(compiled(_float8_product))


class _CompiledLinear:
    __call__ = staticmethod(compiled(lambda x, weight, _: functional.linear(x, weight)))


def _int8_quantize(x: Tensor) -> tuple[Tensor, Tensor]:
    scale = x.abs().amax(1, keepdim=True).float() / 127
    return (x / scale).round().to(torch.int8), scale


def _int_mm(x: Tensor, codes: Tensor, scale: Tensor) -> Tensor:
    x_codes, x_scale = _int8_quantize(x)
    return (torch._int_mm(x_codes, codes.t()) * x_scale).mul_(scale.t()).to(x.dtype)


def _padded(x: Tensor) -> Tensor:
    """`_weight_int8pack_mm` crashes on rows that are not whole, aligned vectors."""
    missing = -x.shape[1] % 32
    return functional.pad(x, (0, missing)) if missing else x


def _int8pack_product(x: Tensor, codes: Tensor, scale: Tensor) -> Tensor:
    return torch._weight_int8pack_mm(_padded(x), codes, scale)


def _int8pack_layer(weight: Tensor) -> nn.Module:
    codes, scale = _int8_quantize(weight)
    return _Layer(_int8pack_product, _padded(codes), scale[:, 0].to(weight.dtype))


def _quanto_layer(weight: Tensor, qtype: quanto.qtype) -> nn.Module:
    """Weights only."""
    model = nn.Sequential(linear_layer(weight))
    quanto.quantize(model, weights=qtype)
    quanto.freeze(model)
    return model[0]


# From a float weight to an inference layer.
LAYERS = {
    "floats": linear_layer,
    "floats, compiled": lambda weight: _Layer(_CompiledLinear(), weight, torch.ones(())),
    "`_scaled_mm`": lambda weight: _Layer(_scaled_mm, *float8_quantize(weight, (0, 1))),
    "float8": lambda weight: _Layer(_float8_product, *float8_quantize(weight)),
    "float8, compiled": lambda weight: _Layer(_CompiledFloat8Product(), *float8_quantize(weight)),
    "`_int_mm`": lambda weight: _Layer(_int_mm, *_int8_quantize(weight)),
    "int8pack": _int8pack_layer,
    **{name: functools.partial(_quanto_layer, qtype=each) for name, each in QUANTO_TYPES.items()},
}


def _types(peer: str, rows: int) -> tuple[torch.dtype, ...]:
    """The float types of the inputs in which a peer may be at its fastest."""
    match peer:
        case "floats":
            return float_types(rows)
        case "floats, compiled":
            return tuple(each for each in float_types(rows) if each != torch.float16)
        case "int8pack":  # it is vectorised for bf16 only
            return (torch.bfloat16,)
        case "quanto qint8":  # it calls int8pack for bf16
            return tuple(dict.fromkeys([machine.FLOAT, torch.bfloat16]))
        case "`_int_mm`" if rows > 16 and not machine.HAS_VNNI:  # a call would take seconds
            return ()
    return (machine.FLOAT,)


class Layers:
    """The peers' layers for one weight, each built when first needed."""

    def __init__(self, weight: Tensor) -> None:
        @functools.cache
        def copies(peer, dtype):
            layer = LAYERS[peer](weight.to(dtype))
            return rotated(layer, weight.numel() * (dtype.itemsize if "floats" in peer else 1))

        self._copies = copies

    def on(self, x: Tensor, names: Iterable[str] = LAYERS) -> dict[str, dict[str, Case]]:
        """Baselines for `compare`."""
        return {
            peer: {
                short_name(dtype): cases.forward(self._copies(peer, dtype), x.to(dtype))
                for dtype in types
            }
            for peer in names
            if (types := _types(peer, len(x)))
        }


def torchao_convert(model: nn.Module) -> None:
    """The default recipe, which is tensorwise. It has no CPU kernels but its emulation."""
    from torchao import float8  # slow to import

    float8.convert_to_float8_training(model, config=float8.Float8LinearConfig(emulate=True))
