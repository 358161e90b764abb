"""Prints llama.cpp's tokens a second in Q8_0, on random weights in the shapes that we time."""

import argparse
import json
import os
import shutil
import subprocess
from pathlib import Path

import gguf
import numpy as np

from generation import NEW_TOKENS, PROMPT_TOKENS, ROUNDS, SHAPES, THREADS, Seconds
from rows import ROOT

Q8_0 = gguf.GGMLQuantizationType.Q8_0
FOLDER = ROOT / "build/gguf"
CONDA_FORGE, FROM_SOURCE = "llama.cpp, conda-forge", "llama.cpp, native build"
MISSING = (
    "generation is timed against llama.cpp, but llama-bench is not on PATH. To get it, run "
    "`micromamba create -y -p ./build/llama.cpp -c conda-forge 'llama.cpp=*=cpu*'` in the "
    "repository. That build uses no AVX2, so docs/performance.md says how to add a faster one."
)


def programs() -> dict[str, Path]:
    """The first llama-bench that came from conda-forge, and the first that did not."""
    found = {}
    for folder in (*os.get_exec_path(), *sorted(ROOT.glob("build/llama.cpp*/bin"))):
        if program := shutil.which("llama-bench", path=folder):
            path = Path(program).resolve()
            is_conda = (path.parents[1] / "conda-meta").is_dir()
            found.setdefault(CONDA_FORGE if is_conda else FROM_SOURCE, path)
    return dict(sorted(found.items()))


def write_model(config, path: Path) -> None:
    """Every matrix is Q8_0, and the embedding also serves as the head."""
    width, inner = config.hidden_size, config.intermediate_size
    keys = config.num_key_value_heads * config.head_dim
    writer = gguf.GGUFWriter(unfinished := path.with_suffix(".unfinished"), "llama")
    writer.add_file_type(gguf.LlamaFileType.MOSTLY_Q8_0)
    writer.add_tokenizer_model("none")
    writer.add_vocab_size(config.vocab_size)
    writer.add_context_length(config.max_position_embeddings)
    writer.add_embedding_length(width)
    writer.add_feed_forward_length(inner)
    writer.add_block_count(config.num_hidden_layers)
    writer.add_head_count(config.num_attention_heads)
    writer.add_head_count_kv(config.num_key_value_heads)
    writer.add_layer_norm_rms_eps(config.rms_norm_eps)

    values = gguf.quantize(np.random.default_rng(0).normal(0, 0.02, 3 << 12), Q8_0)
    block_size, block_bytes = gguf.GGML_QUANT_SIZES[Q8_0]

    def add(name: str, *shape: int) -> None:
        if len(shape) == 1:
            writer.add_tensor(f"{name}.weight", np.ones(shape, np.float32))
        else:
            data = np.resize(values, (shape[0], shape[1] // block_size * block_bytes))
            writer.add_tensor(f"{name}.weight", data, raw_dtype=Q8_0)

    add("token_embd", config.vocab_size, width)
    add("output_norm", width)
    for layer in range(config.num_hidden_layers):
        for name, *shape in [
            ("attn_norm", width),
            ("attn_q", width, width),
            ("attn_k", keys, width),
            ("attn_v", keys, width),
            ("attn_output", width, width),
            ("ffn_norm", width),
            ("ffn_gate", inner, width),
            ("ffn_up", inner, width),
            ("ffn_down", width, inner),
        ]:
            add(f"blk.{layer}.{name}", *shape)
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    unfinished.replace(path)


def model_file(name: str, folder: Path = FOLDER) -> Path:
    path = folder / f"{name.lower().replace(' ', '-')}.gguf"
    if not path.exists():
        folder.mkdir(parents=True, exist_ok=True)
        write_model(SHAPES[name], path)
    return path


def seconds(program: Path, file: Path, rounds: int, new_tokens: int = NEW_TOKENS) -> Seconds:
    """The fastest round of each phase, with flash attention on or off as suits that phase."""

    def fastest(prompt: int, new: int, depth: int) -> float:
        command = [program, "-m", file, "-p", prompt, "-n", new, "-d", depth, "-r", rounds]
        command += ["-t", THREADS, "-ngl", 0, "--no-warmup", "-o", "json", "-fa"]
        outputs = (subprocess.check_output([*map(str, command), flash]) for flash in "01")
        nanoseconds = min(min(json.loads(each)[0]["samples_ns"]) for each in outputs)
        return nanoseconds / 1e9 / (prompt + new)

    return Seconds(fastest(PROMPT_TOKENS, 0, 0), fastest(0, new_tokens, PROMPT_TOKENS))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--models", nargs="+", choices=SHAPES, default=list(SHAPES))
    add("--folder", type=Path, default=FOLDER, help="keeps the GGUF files; default: build/gguf")
    options = parser.parse_args()
    if not programs():
        parser.error(MISSING)
    for name in options.models:
        for build, program in programs().items():
            prompt, decoding = seconds(program, model_file(name, options.folder), ROUNDS[name])
            print(f"{name}, {build}: prompt {1 / prompt:.1f}, decoding {1 / decoding:.1f}")


if __name__ == "__main__":
    main()
