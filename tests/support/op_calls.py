"""A call of each op in `torch.ops.lowp`, private ones too, that passes every tensor it takes."""
# ruff: noqa: C408

import torch

import lowp_ops  # noqa: F401

from oracle import normal_codes as codes
from oracle import random_scale as scale


def _dense(a, a_scale, layout):
    b = codes(6, 5) if layout[1] == "N" else codes(5, 6)
    return dict(a=a, b=b, a_scale=a_scale, b_scale=scale(1, 1), layout=layout, bias=torch.randn(5))


def calls(in_place=False):
    """For each label, the op and its arguments by name. Each call of this draws other values."""
    x, ends, rows = torch.randn(4, 6), torch.randint(5, (3,)).sort()[0], torch.randint(5, ())
    columns = scale(2, 4).t()  # not contiguous
    rounding = dict(rounding="hybrid")
    quantize = dict(x=x, target=224.0, block=[1, 3], valid_rows=rows, **rounding)
    encode = dict(x=x, scale=columns, saturate=False, **rounding)
    by_codes = _dense(codes(4, 6), columns, "NT")
    experts = dict(b=codes(3, 5, 6), b_scale=scale(3, 5, 1), bias=torch.randn(3, 5))
    grouped = by_codes | experts | dict(group_list=ends, group_list_type=0)
    values = {
        f"{name}_values": torch.ops.lowp.hifloat8_dequantize(grouped[name], None, torch.bfloat16)
        for name in "ab"
    }
    frozen = dict(x=torch.randn(2, 2, 6).transpose(0, 1), codes=codes(5, 6), scale=scale(5, 1))
    frozen |= dict(input_scale=scale(1, 1), bias=torch.randn(5), activations="static")
    frozen_experts = dict(x=x, codes=experts["b"], scale=experts["b_scale"], bias=experts["bias"])
    trained = dict(x=x, weight=experts["b_scale"][0].expand(5, 6) * x[0], bias=frozen["bias"])
    coded = dict(out_dtype=torch.float32, group_list=None, group_list_type=0)
    integers = {name: by_codes[name].view(torch.int8) // 16 for name in "ab"}
    float8_experts = dict(a=x, a_scale=None, b=torch.randn(3, 5, 6).to(torch.float8_e4m3fn))
    highest = codes(4, 8).sort(descending=True)[0]
    table = {
        "hifloat8_amax": dict(x=x, block=[1, -1], valid_rows=rows),
        "hifloat8_quantize": quantize,
        "hifloat8_encode": encode,
        "hifloat8_dequantize": dict(codes=codes(4, 6), scale=columns, out_dtype=torch.bfloat16),
        "hifloat8_matmul": by_codes,
        "hifloat8_matmul floats": _dense(x, None, "NN"),
        "hifloat8_matmul transposed": _dense(x.t(), None, "TT"),
        "hifloat8_grouped_matmul": grouped,
        "hifloat8_grouped_matmul floats": grouped | dict(a=x, a_scale=None),
        "_coded_matmul": by_codes | coded | integers,
        "_coded_matmul floats": _dense(x.t(), None, "TT") | coded | dict(b=integers["b"]),
        "_coded_matmul grouped": coded | grouped | float8_experts,
        "_quantize_widened": quantize,
        "_quantize_moved": quantize | dict(block=[1, -1], row_major=True, column_major=True),
        "_encode_widened": encode,
        "_matmul_widened": grouped | values | dict(out_dtype=None),
        "_frozen_linear": frozen,
        "_frozen_linear grouped": frozen | frozen_experts | dict(group_list=ends),
        "_cpu_frozen": frozen | dict(activations=3),
        "_cpu_tensorwise": trained | dict(x_target=15.0, weight_target=224.0),
        "_group_sum": dict(rows=x, group_list=ends, group_list_type=0),
        "_close_gaps": dict(bits=x.view(torch.int32)),
        "_open_gaps": dict(bits=x.view(torch.int32), highest=highest),
        "_compress": dict(x=x.t(), pooled=2),
        "_decompress": dict(codes=codes(4, 6), scale=scale(4, 1), highest=highest, dtype=x.dtype),
        "_copy_after": dict(tensor=x.t(), after=torch.randn(2)),
    }
    if in_place:
        moments = dict(
            mean=codes(4, 6), mean_scale=scale(4, 1), rms=codes(4, 6), rms_scale=scale(4, 1)
        )
        step = dict(param=x.clone(), grad=x, factors=torch.rand(8), seed=rows)
        table["_adamw_step"] = step | moments
    return {
        label: (getattr(torch.ops.lowp, label.split()[0]), arguments)
        for label, arguments in table.items()
    }


def tensor_names(arguments):
    return [name for name, each in arguments.items() if isinstance(each, torch.Tensor)]
