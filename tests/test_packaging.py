"""Installs the package as users would, and runs it away from the checkout."""

import re
import shutil
import sys
import sysconfig
import zipfile

import pytest

from probes import ROOT, run

pytestmark = pytest.mark.slow

TRAIN = """
import sys, torch, lowp_ops
assert lowp_ops.__file__.startswith(sys.prefix), lowp_ops.__file__
layer = lowp_ops.nn.HiFloat8Linear(8, 8)
for _ in range(2):
    layer(torch.ones(2, 8)).sum().backward()
assert torch.allclose(layer.weight.grad, torch.tensor(4.0))
print(*lowp_ops.available_backends())
"""


@pytest.fixture
def source(tmp_path):
    """The files that git would keep, with nothing built."""
    listing = run("git", "ls-files", "-z", "--cached", "--others", "--exclude-standard", cwd=ROOT)
    folder = tmp_path / "source"
    for name in listing.stdout.split("\0"):
        if (ROOT / name).is_file():
            (folder / name).parent.mkdir(parents=True, exist_ok=True)
            shutil.copy(ROOT / name, folder / name)
    return folder


class Environment:
    """A new virtual environment that borrows torch from this one, but not the editable install."""

    def __init__(self, folder):
        run(sys.executable, "-m", "venv", "--without-pip", folder)
        self.folder = folder
        [self.packages] = folder.glob("lib/python*/site-packages")
        (self.packages / "borrowed.pth").write_text(sysconfig.get_path("purelib"))

    def python(self, *arguments, **options):
        return run(self.folder / "bin" / "python", *arguments, cwd=self.folder, **options)

    def install(self, what, **options):
        flags = ["--no-deps", "--ignore-installed", "--no-cache-dir"]
        return self.python("-m", "pip", "install", *flags, what, **options)

    def assert_trains_natively(self):
        assert self.python("-W", "error::RuntimeWarning", "-c", TRAIN).stdout == "reference cpu\n"


@pytest.fixture
def environment(tmp_path):
    return Environment(tmp_path / "environment")


def test_from_a_wheel(source, environment):
    run(sys.executable, "-m", "build", "--wheel", source)
    [wheel] = source.glob("dist/lowp_ops-*.whl")
    names = zipfile.ZipFile(wheel).namelist()
    assert "lowp_ops/py.typed" in names
    assert {name.split("/")[0].partition("-")[0] for name in names} == {"lowp_ops", "lowp_triton"}
    environment.install(wheel)
    environment.assert_trains_natively()
    [module] = environment.packages.rglob("_cpu*.so")
    needed = run("readelf", "--dynamic", module).stdout
    assert "libstdc++" in needed
    assert not any(library in needed for library in ("libtorch", "libc10", "libgomp"))
    interpreted = {"LOWP_BACKEND": "triton", "TRITON_INTERPRET": "1"}
    assert environment.python("-c", TRAIN, **interpreted).stdout == "reference cpu triton\n"
    assert "Plot written" in environment.python("-m", "lowp_ops", "demo", "--steps", 2).stdout


def test_from_an_sdist(source, environment):
    run(sys.executable, "-m", "build", "--sdist", source)
    environment.install(*source.glob("dist/lowp_ops-*.tar.gz"))
    environment.assert_trains_natively()


def test_from_a_git_url(source, environment):
    git = ["git", "-C", source, "-c", "user.name=test", "-c", "user.email=test@example.invalid"]
    for step in (["init"], ["add", "."], ["commit", "--no-gpg-sign", "-m", "Test"]):
        run(*git, *step)
    environment.install(f"git+{source.as_uri()}")
    environment.assert_trains_natively()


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
    variables = {"ASCEND_HOME_PATH": tmp_path / "cann", "CMAKE_ARGS": "-DCMAKE_BUILD_TYPE=None"}

    refused = environment.install(source, check=False, LOWP_REQUIRE_NATIVE="1", **variables)
    assert refused.returncode != 0
    assert "no dav-3510 in this release" in refused.stdout + refused.stderr

    environment.install(source, **variables)
    environment.assert_trains_natively()
    shown = environment.python("-m", "lowp_ops", "info").stdout
    [log] = environment.packages.rglob("_ascend_build.log")
    assert re.search(
        f"ascend +MISSING: .*failed to build: .*no dav-3510 in this release.*{log}", shown
    )
