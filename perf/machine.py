"""The hardware and software that a figure was measured on."""

import hashlib
import importlib.metadata
import os
import platform
import subprocess
from pathlib import Path
from typing import Any

import torch

import lowp_ops
from lowp_ops import _backends

ALL_THREADS = torch.get_num_threads()  # torch's default, read before anything sets another
_FEATURES = torch.cpu.get_capabilities()
HAS_BF16 = any(map(_FEATURES.get, ("avx512_bf16", "amx_bf16", "bf16")))
HAS_VNNI = bool(_FEATURES.get("avx512_vnni"))  # without it, `torch._int_mm` is a scalar loop
# The type in which torch multiplies many rows fastest here, and so the one that models run in.
FLOAT = torch.bfloat16 if HAS_BF16 else torch.float32
COMPILER = os.environ.get("CXX", "c++")
# Makes torch, oneDNN and MKL run as on a processor without AVX-512.
AVX2_ONLY = {
    "ATEN_CPU_CAPABILITY": "avx2",
    "ONEDNN_MAX_CPU_ISA": "AVX2",
    "MKL_ENABLE_INSTRUCTIONS": "AVX2",
}
_PACKAGES = ["torch", "torchao", "optimum-quanto", "en_dtypes", "transformers"]


def processor() -> str:
    info = Path("/proc/cpuinfo")
    lines = info.read_text().partition("\n\n")[0].splitlines() if info.exists() else []
    fields = {key.strip(): value.strip() for key, _, value in (x.partition(":") for x in lines)}
    if "CPU part" in fields:  # Linux gives no name for an Arm processor
        maker, part = fields["CPU implementer"], fields["CPU part"]
        return f"{platform.machine()} (implementer {maker}, part {part})"
    if "cpu family" not in fields:
        return platform.machine()
    return f"{fields['model name']} (family {fields['cpu family']}, model {fields['model']})"


def _caches() -> dict[str, str]:
    return {
        f"L{(cache / 'level').read_text().strip()}": (cache / "size").read_text().strip()
        for cache in sorted(Path("/sys/devices/system/cpu/cpu0/cache").glob("index*"))
        if (cache / "type").read_text().strip() != "Instruction"
    }


def seconds_of_other_work() -> float:
    """Processor time since boot, less that of this process and its finished children."""
    user, nice, system, *_, steal = map(int, Path("/proc/stat").read_text().split()[1:9])
    return (user + nice + system + steal) / os.sysconf("SC_CLK_TCK") - sum(os.times()[:4])


def _package_digest() -> str:
    """Tells one build of lowp_ops from another of the same version."""
    files = sorted(Path(lowp_ops.__file__).parent.rglob("*"))
    contents = b"".join(file.read_bytes() for file in files if file.suffix in (".py", ".so"))
    return hashlib.sha256(contents).hexdigest()[:12]


def commit() -> str:
    command = ["git", "-C", Path(__file__).parent, "rev-parse", "--short", "HEAD"]
    return subprocess.run(command, capture_output=True, text=True).stdout.strip() or "unknown"


def best_tier() -> str:
    from lowp_ops._backends import _cpu

    return _cpu.supported_tiers()[-1]


def describe() -> dict[str, Any]:
    from lowp_ops._backends import _cpu

    _backends.load("cpu")  # which chooses the tier
    compiler = subprocess.check_output([COMPILER, "--version"], text=True)
    return {
        "hardware": {
            "processor": processor(),
            "tier": _cpu.current_tier(),
            "threads": ALL_THREADS,
            "caches": _caches(),
            "memory_gib": round(os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES") / 2**30),
        },
        "versions": {
            "lowp-ops": f"{lowp_ops.__version__} ({_package_digest()})",
            **{name: importlib.metadata.version(name) for name in _PACKAGES},
            "Python": platform.python_version(),
            "glibc": platform.libc_ver()[1],
            "compiler": compiler.partition("\n")[0],
        },
    }
