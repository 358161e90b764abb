"""Prints each frozen mode's KL divergence from the float32 model, beside float8 and int8."""

import argparse
import copy
import pydoc_data.topics

import en_dtypes
import torch
import transformers
from optimum import quanto
from torch import nn
from transformers.pytorch_utils import Conv1D

import lowp_ops

MODELS = ["HuggingFaceTB/SmolLM2-135M-Instruct", "distilbert/distilgpt2"]


def windows_of(name):
    """Eight windows to measure on, and the next one to calibrate on."""
    topics = pydoc_data.topics.topics
    text = " ".join(" ".join(topics[each] for each in ("execmodel", "objects", "types")).split())
    tokens = transformers.AutoTokenizer.from_pretrained(name)(text, verbose=False)["input_ids"]
    return torch.tensor(tokens[: 9 * 512]).view(9, 1, 512).split([8, 1])


def frozen(method=None, **options):
    def scheme(model, batches):
        if method:
            lowp_ops.calibrate(model.base_model, list(batches), method=method)
        lowp_ops.freeze(model, **options)

    return scheme


def linear_layers(model):
    """All but the head. quanto takes no Conv1D, so those become nn.Linear."""
    for name, layer in list(model.base_model.named_modules()):
        if isinstance(layer, Conv1D):
            linear = nn.Linear(layer.nx, layer.nf)
            linear.weight.data, linear.bias = layer.weight.data.t().contiguous(), layer.bias
            model.base_model.set_submodule(name, linear)
    return [layer for layer in model.base_model.modules() if isinstance(layer, nn.Linear)]


def to_e4m3(x):
    scale = x.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 448
    return (x / scale).to(torch.float8_e4m3fn).float() * scale


def to_hifloat8(x):
    scale = x.abs().amax(-1, keepdim=True).clamp(min=1e-30) / 15
    rounded = (x / scale).numpy().astype(en_dtypes.hifloat8).astype("float32")
    return torch.from_numpy(rounded) * scale


def fake(rounded, activations):
    """Rounds floats, with a scale for each channel and for each token."""

    def scheme(model, batches):
        for layer in linear_layers(model):
            layer.weight.data = rounded(layer.weight.data)
            if activations:
                layer.register_forward_pre_hook(lambda _, inputs: rounded(inputs[0]))

    return scheme


def int8(activations):
    def scheme(model, batches):
        layers = linear_layers(model)
        names = [name for name, layer in model.named_modules() if layer in layers]
        quanto.quantize(model, quanto.qint8, activations, include=names)
        if activations:
            for layer in model.modules():
                if isinstance(layer, quanto.nn.QLinear):
                    layer.disable_output_quantization()  # only inputs are rounded, as in ours
            with quanto.Calibration(streamline=False):
                model(*batches)
        quanto.freeze(model)

    return scheme


SCHEMES = {
    'HiF8, `"row"`': frozen(),
    'HiF8, `"row"`, groups of 64': frozen(group_size=64),
    'HiF8, `"tensor"`': frozen(activations="tensor"),
    'HiF8, `"static"`, `"absmax"`': frozen("absmax", activations="static"),
    'HiF8, `"static"`, `"mse"`': frozen("mse", activations="static"),
    "HiF8, weights only": frozen(activations=None),
    "HiF8, weights only, groups of 64": frozen(activations=None, group_size=64),
    'HiF8, `"row"`, faked with `en_dtypes`': fake(to_hifloat8, True),
    "float8 e4m3, a scale for each token": fake(to_e4m3, True),
    "float8 e4m3, weights only": fake(to_e4m3, False),
    "quanto int8, static": int8(quanto.qint8),
    "quanto int8, weights only": int8(None),
}


def log_probabilities(model, window):
    return model(window).logits[0, :-1].log_softmax(-1)


@torch.no_grad()
def divergences(name, labels, count=8):
    """Yields each scheme's label and its mean divergence for a token, over `count` windows."""
    windows, batches = windows_of(name)
    model = transformers.AutoModelForCausalLM.from_pretrained(name, dtype=torch.float32).eval()
    targets = [log_probabilities(model, window) for window in windows[:count]]
    for label in labels:
        changed = copy.deepcopy(model)
        SCHEMES[label](changed, batches)
        each = [
            (target.exp() * (target - log_probabilities(changed, window))).sum(-1).mean()
            for window, target in zip(windows[:count], targets, strict=True)
        ]
        yield label, torch.stack(each).mean().item()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("models", nargs="*", default=MODELS)
    for name in parser.parse_args().models:
        print(name)
        for label, divergence in divergences(name, SCHEMES):
            print(f"  {label:<40}{divergence:.4f}", flush=True)


if __name__ == "__main__":
    main()
