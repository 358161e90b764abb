"""Trains with each recipe beside bf16, and compares the final loss on held-out text.

    python perf/convergence.py --output build/convergence

It takes about half an hour on one core. Finished runs are kept in the output folder, so a second
call continues where the first stopped. The exit status is 1 if a recipe misses the target.
"""

import argparse
import dataclasses
import functools
import json
import statistics
import sys
from collections.abc import Callable
from pathlib import Path

import torch
import transformers
from matplotlib.figure import Figure
from torch import Tensor, nn
from tqdm import tqdm

import lowp_ops
from lowp_ops._cli.text import builtin_text

TARGET = 0.01
SEEDS = 3
PRETRAINED = "HuggingFaceTB/SmolLM2-135M-Instruct"
HYBRID = lowp_ops.HiFloat8LinearStrategy(
    grad_output_quantizer=lowp_ops.HiFloat8Quantizer(224.0, rounding="hybrid")
)
RECIPES = {name: name for name in ("tensorwise", "rowwise", "direct", "delayed")}
RECIPES["hybrid"] = lambda name, module: HYBRID
# No HiF8, and experts in float32. Its gap shows how far rounding of any kind moves a seed's result.
CONTROL = "control"
SMALL = {
    "vocab_size": 256,
    "hidden_size": 128,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "num_key_value_heads": 4,
    "attn_implementation": "eager",  # faster on the CPU, at this size
}
_STYLES = {"bf16": {"color": "0.6", "lw": 4}, CONTROL: {"color": "black", "lw": 1, "ls": "--"}}

Curve = list[tuple[int, float]]  # steps done, and the held-out loss
Results = dict[str, dict[str, list[Curve]]]  # by task, then recipe, then seed


def dense() -> nn.Module:
    return transformers.LlamaForCausalLM(transformers.LlamaConfig(intermediate_size=384, **SMALL))


def mixture() -> nn.Module:
    config = transformers.MixtralConfig(
        intermediate_size=128,
        num_local_experts=4,
        num_experts_per_tok=2,
        experts_implementation="eager",  # the default ignores autocast, and would run in float32
        **SMALL,
    )
    return transformers.MixtralForCausalLM(config)


def pretrained() -> nn.Module:
    return transformers.AutoModelForCausalLM.from_pretrained(PRETRAINED, dtype=torch.float32)


def byte_tokens() -> Tensor:
    return torch.tensor(list(builtin_text().encode()))


def pretrained_tokens() -> Tensor:
    tokenizer = transformers.AutoTokenizer.from_pretrained(PRETRAINED)
    return torch.tensor(tokenizer(builtin_text(), verbose=False)["input_ids"])


@dataclasses.dataclass(frozen=True)
class Task:
    model: Callable[[], nn.Module]
    tokens: Callable[[], Tensor]
    batch: tuple[int, int]
    steps: int
    learning_rate: float
    held_out_windows: int
    evaluations: int
    recipe_seeds: int  # bf16 always runs all the seeds
    controls: tuple[str, ...] = ()


TASKS = {
    "dense": Task(dense, byte_tokens, (16, 64), 500, 3e-3, 512, 5, SEEDS),
    "MoE": Task(mixture, byte_tokens, (16, 64), 500, 3e-3, 512, 5, SEEDS, (CONTROL,)),
    "SmolLM2-135M": Task(pretrained, pretrained_tokens, (2, 128), 30, 1e-4, 24, 3, 1),
}


def loss_of(model: nn.Module, windows: Tensor) -> Tensor:
    with torch.autocast("cpu", dtype=torch.bfloat16):
        return model(input_ids=windows, labels=windows, use_cache=False).loss


@torch.no_grad()
def held_out_loss(model: nn.Module, batches: tuple[Tensor, ...]) -> float:
    model.eval()
    loss = statistics.fmean(loss_of(model, batch).item() for batch in batches)
    model.train()
    return loss


def train(task: Task, tokens: Tensor, recipe: str, seed: int) -> Curve:
    """A seed fixes the first weights and the batches. The text's last tenth is held out."""
    (size, context), split = task.batch, len(tokens) * 9 // 10
    held_out = tokens[split:].unfold(0, context, context)[: task.held_out_windows].split(size)
    windows = tokens[:split].unfold(0, context, 1)
    torch.manual_seed(seed)
    starts = torch.randint(len(windows), (task.steps, size))
    model = task.model().train()
    if recipe == CONTROL:
        model.set_experts_implementation("grouped_mm")
    elif recipe != "bf16":
        lowp_ops.convert(model, RECIPES[recipe])
    optimizer = torch.optim.AdamW(model.parameters(), task.learning_rate, fused=True)
    schedule = transformers.get_linear_schedule_with_warmup(optimizer, task.steps // 10, task.steps)
    # A direct cast has no scales of its own, so it needs the loss scaled.
    scaler = torch.amp.GradScaler("cpu", init_scale=2.0**12, enabled=recipe == "direct")
    curve = []
    for step, batch in enumerate(starts, 1):
        scaler.scale(loss_of(model, windows[batch])).backward()
        scaler.unscale_(optimizer)
        nn.utils.clip_grad_norm_(model.parameters(), 1.0, foreach=True)
        scaler.step(optimizer)
        scaler.update()
        lowp_ops.update_scales(model)
        optimizer.zero_grad()
        schedule.step()
        if step % (task.steps // task.evaluations) == 0:
            curve.append((step, held_out_loss(model, held_out)))
    return curve


def gaps(runs: dict[str, list[Curve]], recipe: str, point: int = -1) -> list[float]:
    """For each seed, the recipe's loss relative to that of bf16 with the same seed."""
    pairs = zip(runs[recipe], runs["bf16"], strict=False)
    return [ours[point][1] / plain[point][1] - 1 for ours, plain in pairs]


def seed_gaps(runs: dict[str, list[Curve]], point: int = -1) -> list[float]:
    """For each seed, bf16's loss relative to its mean over the seeds."""
    losses = [curve[point][1] for curve in runs["bf16"]]
    return [loss / statistics.fmean(losses) - 1 for loss in losses]


def report(results: Results) -> bool:
    """Prints the table, and returns whether every recipe met the target."""
    met = True
    print(f"{'model':<14}{'recipe':<12}{'loss':>7}{'gap':>8}  by seed")
    for name, runs in results.items():
        for recipe, curves in runs.items():
            each = seed_gaps(runs) if recipe == "bf16" else gaps(runs, recipe)
            loss, gap = statistics.fmean(curve[-1][1] for curve in curves), statistics.fmean(each)
            is_missed = recipe in RECIPES and abs(gap) > TARGET
            met &= not is_missed
            shown = "" if recipe == "bf16" else f"{gap:+.2%}"
            seeds = " ".join(f"{one:+.2%}" for one in each)
            verdict = "  MISSED" if is_missed else ""
            print(f"{name:<14}{recipe:<12}{loss:7.4f}{shown:>8}  {seeds}{verdict}")
    return met


def plot(results: Results, path: Path) -> None:
    figure = Figure(figsize=(3.8 * len(results), 5.6), dpi=100, layout="constrained")
    columns = figure.subplots(2, len(results), sharex="col", squeeze=False).T
    for (top, bottom), (name, runs) in zip(columns, results.items(), strict=True):
        steps = [step for step, _ in runs["bf16"][0]]
        points, seeds = range(len(steps)), TASKS[name].recipe_seeds
        for recipe, curves in runs.items():
            losses = [statistics.fmean(curve[i][1] for curve in curves[:seeds]) for i in points]
            style = _STYLES.get(recipe, {"lw": 1.2})
            top.plot(steps, losses, label=recipe, **style)
            if recipe != "bf16":
                means = [100 * statistics.fmean(gaps(runs, recipe, i)) for i in points]
                bottom.plot(steps, means, marker=".", **style)
        low, high = ([100 * side(seed_gaps(runs, i)) for i in points] for side in (min, max))
        bottom.fill_between(steps, low, high, color="0.85", label="bf16's seeds")
        for side in (-100, 100):
            bottom.axhline(side * TARGET, color="0.3", ls=":", lw=1)
        top.set_title(name)
        top.legend()
        bottom.set_xlabel("step")
    for axes, label in zip(columns[0], ("held-out loss", "gap to bf16 (%)"), strict=True):
        axes.set_ylabel(label)
    columns[0][1].legend()
    figure.savefig(path)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--output", type=Path, default=Path("build/convergence"), metavar="FOLDER")
    parser.add_argument("--tasks", nargs="+", choices=TASKS, default=list(TASKS))
    parser.add_argument("--threads", type=int, default=1)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    transformers.logging.disable_progress_bar()
    options.output.mkdir(parents=True, exist_ok=True)

    results: Results = {}
    for name in options.tasks:
        task, runs = TASKS[name], results.setdefault(name, {})
        tokens = functools.cache(task.tokens)
        jobs = [("bf16", seed) for seed in range(SEEDS)]
        jobs += [
            (each, seed) for each in (*RECIPES, *task.controls) for seed in range(task.recipe_seeds)
        ]
        for recipe, seed in tqdm(jobs, desc=name, unit="run"):
            file = options.output / f"{name}-{recipe}-{seed}.json"
            if not file.exists():
                file.write_text(json.dumps(train(task, tokens(), recipe, seed)))
            runs.setdefault(recipe, []).append(json.loads(file.read_text()))
    plot(results, options.output / "convergence.png")
    return 0 if report(results) else 1


if __name__ == "__main__":
    sys.exit(main())
