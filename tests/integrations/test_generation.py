"""The way of docs/generation.md gives plain `generate`'s logits, and compiles once."""

import os
import re
from unittest import mock

import pytest
import torch

from probes import ROOT


def follow_the_page(settings=""):
    page, names = (ROOT / "docs/generation.md").read_text(encoding="utf-8"), {}
    code = "\n".join(re.findall(r"```python\n(.*?)```", page, re.DOTALL))
    exec(code.replace("heads=2,", f"heads=2, num_key_value_heads=1, {settings}"), names)
    return names


@pytest.mark.slow
@mock.patch.dict(os.environ)
def test_the_documented_way():
    names = follow_the_page()
    model = names["model"]

    def logits(prompt, **options):
        lengths = {"min_new_tokens": 4, "max_new_tokens": 4}
        returned = {"output_logits": True, "return_dict_in_generate": True}
        return torch.stack(model.generate(prompt, **lengths, **returned, **options).logits)

    prompts = [torch.arange(3, 3 + length)[None] for length in (2, 11)]
    with (
        torch.compiler.set_stance("fail_on_recompile"),
        torch.profiler.profile(acc_events=True) as profile,
    ):
        fast = [logits(each, cache_implementation="static", max_cache_len=64) for each in prompts]
    calls = [each.name for each in profile.events()]
    assert {each for each in calls if each.startswith("lowp::")} == {"lowp::_cpu_frozen"}
    assert sum(each.startswith("Torch-Compiled Region") for each in calls) == 6
    ids = prompts[1]
    by_embedding = model(inputs_embeds=model.get_input_embeddings()(ids))
    assert torch.equal(by_embedding.logits, model(ids, torch.ones_like(ids)).logits)
    with (
        torch.compiler.set_stance("fail_on_recompile"),
        pytest.raises(RuntimeError, match="recompile"),
    ):
        follow_the_page('hidden_act="relu",')  # it must not run the first model's code
    model.forward = names["eager"]
    for prompt, got in zip(prompts, fast, strict=True):
        expected = logits(prompt)
        assert torch.dist(got, expected) < 0.01 * expected.norm()
