"""Installs the package as users would, and runs it away from the checkout."""

import importlib.metadata
import json
import re
import runpy
import shutil
import sys
import sysconfig
import zipfile

import pytest
import torch
from safetensors.torch import load_file

from models import causal_lm, tokenizer, words
from probes import ROOT, run

pytestmark = pytest.mark.slow

# Clean environments get the release that runs the tests, so pip has no other torch to download.
TORCH = importlib.metadata.version("torch").partition("+")[0]
TRANSFORMERS = importlib.metadata.version("transformers")

TRAIN = """
import sys, torch, lowp_ops
assert lowp_ops.__file__.startswith(sys.prefix), lowp_ops.__file__
layer = lowp_ops.nn.HiFloat8Linear(8, 8)
for _ in range(2):
    layer(torch.ones(2, 8)).sum().backward()
assert torch.allclose(layer.weight.grad, torch.tensor(4.0))
print(*lowp_ops.available_backends())
"""

SAVE_AND_LOAD = """
import torch, lowp_ops
saved, loaded, x = torch.nn.Linear(8, 8), torch.nn.Linear(8, 8), torch.randn(2, 8)
lowp_ops.calibrate(saved, [x])
lowp_ops.freeze(saved, activations="static")
lowp_ops.save(saved, "frozen.safetensors")
lowp_ops.load(loaded, "frozen.safetensors")
assert torch.equal(loaded(x), saved(x))
"""


class Environment:
    """A new virtual environment, in which commands run away from the checkout."""

    def __init__(self, folder, *flags):
        run(sys.executable, "-m", "venv", *flags, folder)
        self.folder = folder
        [self.packages] = folder.glob("lib/python*/site-packages")

    def borrow(self):
        """Adds the packages of the tests' own environment, but not its editable install."""
        (self.packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    def python(self, *arguments, cwd=None, **options):
        program = self.folder / "bin" / "python"
        # pip compiles nothing here, so the first import must leave its bytecode for the next.
        unset = {"PYTHONPATH": "", "PYTHONDONTWRITEBYTECODE": ""}
        return run(program, *arguments, cwd=cwd or self.folder, **unset, **options)

    def install(self, what, **options):
        """With the borrowed build tools. Fetching them is left to the clean installs."""
        flags = ["--no-deps", "--ignore-installed", "--no-cache-dir", "--no-build-isolation"]
        return self.python("-m", "pip", "install", *flags, what, **options)

    def install_with_dependencies(self, *what):
        self.python("-m", "pip", "install", "--no-compile", f"torch=={TORCH}", *what)

    def assert_trains_natively(self):
        assert self.python("-W", "error::RuntimeWarning", "-c", TRAIN).stdout == "reference cpu\n"

    def assert_works_with_no_extra(self):
        self.assert_trains_natively()
        self.python("-c", SAVE_AND_LOAD)
        demo = self.python("-m", "lowp_ops", "demo", "--steps", 2).stdout
        assert "on backend cpu" in demo
        assert "No plot written" in demo
        check = self.python("-m", "lowp_ops", "check").stdout
        assert f"torch {TORCH}" in check
        assert re.search(r"Backend cpu on cpu.*\n(\d\d+) of \1 cases passed", check, re.DOTALL)

    def assert_compares_and_quantizes(self):
        causal_lm("Llama").save_pretrained(self.folder / "model")
        tokenizer().save_pretrained(self.folder / "model")
        (self.folder / "text").write_text(words(64))
        options = ["--text", "text", "--formats", "hifloat8", "--methods", "nearest", "--json"]
        [row] = json.loads(self.python("-m", "lowp_ops", "compare", "model", *options).stdout)[
            "rows"
        ]
        assert 0 < row["kl"] < 1e-4
        self.python("-m", "lowp_ops", "quantize", "model", "out")
        written = load_file(self.folder / "out" / "model.safetensors")
        codes = [each.dtype for name, each in written.items() if name.endswith(".codes")]
        assert codes == [torch.uint8] * 14


@pytest.fixture
def clean(tmp_path):
    """An environment that holds only pip."""
    yield Environment(tmp_path / "clean")
    shutil.rmtree(tmp_path / "clean")  # torch takes gigabytes, and pytest keeps its folders


@pytest.fixture
def environment(tmp_path):
    """An environment that borrows torch, which is quicker than installing it."""
    made = Environment(tmp_path / "environment", "--without-pip")
    made.borrow()
    return made


def test_from_a_wheel_built_from_the_sdist(source, clean):
    run(sys.executable, "-m", "build", source, PYTHONPATH="")
    [wheel] = source.glob("dist/lowp_ops-*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert "lowp_ops/py.typed" in names
    assert {name.split("/")[0].partition("-")[0] for name in names} == {"lowp_ops", "lowp_triton"}
    clean.install_with_dependencies(wheel)
    clean.assert_works_with_no_extra()
    [module] = clean.packages.glob("lowp_ops/_backends/_cpu*.so")
    needed = run("readelf", "--dynamic", module).stdout
    assert "libstdc++" in needed
    assert not any(library in needed for library in ("libtorch", "libc10", "libgomp"))

    clean.borrow()  # for Triton, matplotlib and transformers
    interpreted = {"LOWP_BACKEND": "triton", "TRITON_INTERPRET": "1"}
    assert clean.python("-c", TRAIN, **interpreted).stdout == "reference cpu triton\n"
    clean.assert_compares_and_quantizes()
    assert (clean.folder / "lowp_compare.png").read_bytes().startswith(b"\x89PNG")


def test_from_a_git_url(source, clean):
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Test"]):
        run(*git, *step)
    clean.install_with_dependencies(f"git+{source.as_uri()}")
    clean.assert_works_with_no_extra()
    clean.install_with_dependencies("lowp-ops[hf]", f"transformers=={TRANSFORMERS}")
    clean.assert_compares_and_quantizes()

    in_the_clone = clean.python("-m", "lowp_ops", "info", cwd=source)
    for shown in ("cpu +MISSING:", "ascend-model +MISSING:", "backend is unavailable:"):
        advice = f"{shown} .*its source tree, {source}, .*another folder.*pip install -e"
        assert re.search(advice, in_the_clone.stdout + in_the_clone.stderr)


@pytest.mark.parametrize("compiler", ["no-such-compiler", "false"])
def test_without_a_compiler_it_runs_on_reference_and_warns_once(source, environment, compiler):
    refused = environment.install(source, check=False, CXX=compiler, LOWP_REQUIRE_NATIVE="1")
    assert refused.returncode != 0
    assert "LOWP_REQUIRE_NATIVE is set" in refused.stdout + refused.stderr

    environment.install(source, CXX=compiler)
    result = environment.python("-W", "always::RuntimeWarning", "-c", TRAIN)
    assert result.stdout == "reference\n"
    assert result.stderr.count("running on its slow 'reference' backend") == 1
    assert "no working C++ compiler" in result.stderr
    assert (
        "MISSING: its native module was not built"
        in environment.python("-m", "lowp_ops", "info").stdout
    )
    forced = environment.python("-c", TRAIN, check=False, LOWP_BACKEND="cpu")
    assert "the 'cpu' backend is unavailable" in forced.stderr


def test_a_transformers_that_the_extra_rules_out_is_refused(monkeypatch):
    minor = int(re.search(r'"transformers>=5\.(\d+)"', (ROOT / "pyproject.toml").read_text())[1])
    assert f"transformers==5.{minor}.0" in (ROOT / "Makefile").read_text()
    importlib.import_module("lowp_ops.integrations.transformers")

    def import_under(version):
        monkeypatch.setattr(importlib.metadata, "version", lambda name: version)
        runpy.run_path(ROOT / "lowp_ops" / "integrations" / "transformers.py")

    import_under(f"5.{minor}.0")
    with pytest.raises(ImportError, match=rf"(?s)>=5\.{minor} is required.*Upgrade it"):
        import_under(f"5.{minor - 1}.9")


def test_any_other_build_failure_fails_the_install(source, environment):
    (source / "csrc" / "cpu" / "kernels" / "kernels.h").write_text("#error broken on purpose\n")
    result = environment.install(source, check=False)
    assert result.returncode != 0
    assert "broken on purpose" in result.stdout + result.stderr
    assert not (environment.packages / "lowp_ops").exists()


def test_a_failed_ascend_build_leaves_the_rest_and_info_says_why(source, environment, tmp_path):
    package = tmp_path / "cann" / "lib64" / "cmake"
    package.mkdir(parents=True)
    (package / "asc-config.cmake").write_text('message(FATAL_ERROR "no dav-3510 in this release")')
    variables = {"ASCEND_HOME_PATH": tmp_path / "cann"}

    refused = environment.install(source, check=False, LOWP_REQUIRE_NATIVE="1", **variables)
    assert refused.returncode != 0
    assert "no dav-3510 in this release" in refused.stdout + refused.stderr

    environment.install(source, **variables)
    environment.assert_trains_natively()
    shown = environment.python("-m", "lowp_ops", "info").stdout
    [log] = environment.packages.rglob("_ascend_950_build.log")
    assert re.search(
        f"ascend +MISSING: .*failed to build: .*no dav-3510 in this release.*{log}", shown
    )
