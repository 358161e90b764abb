import os
import shlex

import pytest

from probes import ROOT, run


@pytest.fixture(scope="session")
def compile_cxx(tmp_path_factory):
    """Builds sources, named from the repository's root, against csrc/ and further headers."""

    def build(*sources, flags=()):
        program = tmp_path_factory.mktemp("cxx") / "program"
        compiler = shlex.split(os.environ.get("CXX") or "c++")
        strict = ["-std=c++17", "-Wall", "-Wextra", "-Werror", "-fno-strict-aliasing"]
        run(*compiler, *strict, "-Icsrc", *flags, *sources, "-o", program, cwd=ROOT)
        return program

    return build
