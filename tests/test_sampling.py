import sampling

CASES = [f"test_a[{m}-{layout}]" for m in range(10) for layout in ("NN", "NT", "TN", "TT")]


def test_a_sample_keeps_every_test_and_every_layout():
    names = [*CASES, "test_b[1]", "test_c"]
    kept = set(names) - sampling.left_out(names, 4)
    assert len(kept) == 12
    assert {"test_b[1]", "test_c"} < kept
    assert {name[-3:-1] for name in kept & set(CASES)} == {"NN", "NT", "TN", "TT"}
    assert sampling.left_out(names[::-1], 4) == set(names) - kept


def test_one_in_one_is_everything():
    assert not sampling.left_out(CASES, 1)
