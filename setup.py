"""Builds the native module through CMake. The rest of the packaging is in pyproject.toml."""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).parent.resolve()
COMPILER = os.environ.get("CXX") or "c++"

PROBE = """
#include <optional>
#if defined(__clang__) ? __clang_major__ < 12 : __GNUC__ < 10
#error "the kernels need GCC 10 or Clang 12, or later"
#endif
int main() { return std::optional<int>(0).value(); }
"""


def compiler_problem() -> str | None:
    """Why no C++ program can be built here. Only this excuses a missing native module."""
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "probe.cpp").write_text(PROBE)
        command = [*shlex.split(COMPILER), "-std=c++17", "probe.cpp", "-o", "probe"]
        try:
            result = subprocess.run(command, cwd=folder, capture_output=True, text=True)
        except OSError as error:
            return str(error)
    if result.returncode == 0:
        return None
    return result.stderr.strip() or f"it exited with status {result.returncode}"


class CMakeBuild(build_ext):
    def run(self) -> None:
        problem = compiler_problem()
        if problem is None:
            super().run()
            return
        message = f"the C++ compiler {COMPILER!r} does not work: {problem}"
        if os.environ.get("LOWP_REQUIRE_NATIVE") == "1":
            raise SystemExit(f"error: LOWP_REQUIRE_NATIVE is set, but {message}")
        self.warn(f"lowp-ops will run on its slow 'reference' backend, because {message}")
        self.extensions = []

    def build_extension(self, extension: Extension) -> None:
        target = Path(self.get_ext_fullpath(extension.name)).resolve()
        # Always a new folder: CMake's cache would name tools of a build environment that is gone.
        with tempfile.TemporaryDirectory() as folder:
            options = [
                f"-DPython_EXECUTABLE={sys.executable}",
                f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
                f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY={target.parent}",
                *(["-GNinja"] if shutil.which("ninja") else []),
                *shlex.split(os.environ.get("CMAKE_ARGS", "")),
            ]
            environment = {**os.environ, "CXX": COMPILER}
            environment.setdefault("CMAKE_BUILD_PARALLEL_LEVEL", str(os.cpu_count() or 1))
            for arguments in (["-S", str(ROOT), "-B", folder, *options], ["--build", folder]):
                subprocess.run(["cmake", *arguments], env=environment, check=True)
        if not target.exists():
            raise SystemExit(f"error: CMake did not produce {target}")


setup(ext_modules=[Extension("lowp_ops._backends._cpu", [])], cmdclass={"build_ext": CMakeBuild})
