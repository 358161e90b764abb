from probes import run


def test_tiles_fit_their_buffers_cover_the_data_and_fill_the_cores(compile_cxx):
    sources = "tests/ascend/tiling_test.cpp", "csrc/ascend/host/tiling.cpp"
    program = compile_cxx(*sources, flags=["-fsanitize=undefined", "-fno-sanitize-recover=all"])
    assert int(run(program).stdout) > 1_000_000
