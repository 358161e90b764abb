"""`HiFloat8Cache`. transformers' own layers keep it, so windows and rollback work as they define.

They are handed tensors that hold codes, and that stay codes through all that a layer does to them.
"""

import warnings
from typing import Any

import torch
from torch import Tensor
from transformers import DynamicCache, PreTrainedConfig

from lowp_ops._formats import QType, format_of, qhifloat8
from lowp_ops._ops.checks import Checks
from lowp_ops.integrations._transformers import compat
from lowp_ops.integrations._transformers.cache.attention import FEW_QUERIES, Attended
from lowp_ops.integrations._transformers.cache.states import Cached
from lowp_ops.integrations._transformers.cache.tokens import Plan, Tokens

_check = Checks("HiFloat8Cache")


def _bytes_in(held: object) -> int:
    if isinstance(held, Cached):
        return held.tokens.nbytes
    if isinstance(held, Tensor):
        return held.untyped_storage().nbytes() if held.dim() else 0  # not a window's size
    if isinstance(held, dict):
        held = list(held.values())
    return sum(map(_bytes_in, held)) if isinstance(held, list | tuple) else 0


def _with_gradient(floats: Tensor, new: Tensor) -> Tensor:
    """Straight through to the tokens of this call. Earlier ones are constants."""
    earlier = floats.shape[-2] - new.shape[-2]
    return floats + torch.nn.functional.pad(new - new.detach(), (0, 0, earlier, 0))


class HiFloat8Cache(DynamicCache):
    """A transformers KV cache in 8 bits, which takes about half the memory of bfloat16.

    It is a `DynamicCache`. Pass it as `cache`, which older releases of transformers call
    `past_key_values`. Each token of each attention head has a scale. See docs/cache.md.

    Args:
        config: The model's config.
        qtype: The format of the keys and values, as a `QType` or its name.
        reserve: How many tokens to make room for at the start, so that the codes need not move as
            the cache grows. Layers with a sliding window ignore it.

    Attributes:
        nbytes: All the memory that it holds: codes, scales, room to grow and any recurrent state.

    Example:
        >>> import transformers
        >>> from lowp_ops.integrations.transformers import HiFloat8Cache
        >>> sizes = {"hidden_size": 64, "intermediate_size": 64, "vocab_size": 64}
        >>> config = transformers.LlamaConfig(num_hidden_layers=1, **sizes)
        >>> model, cache = transformers.LlamaForCausalLM(config), HiFloat8Cache(config)
        >>> output = model(torch.tensor([[5, 9, 3]]), cache=cache)
        >>> cache.get_seq_length()
        3
        >>> cache.reset()
    """

    def __init__(
        self, config: PreTrainedConfig, *, qtype: QType | str = qhifloat8, reserve: int = 0
    ) -> None:
        if not isinstance(config, PreTrainedConfig):
            raise TypeError(
                f"HiFloat8Cache: config must be a model's config, got {type(config).__name__}"
            )
        if type(reserve) is not int:
            raise TypeError(f"HiFloat8Cache: reserve must be an integer, got {reserve!r}")
        _check.that(reserve >= 0, lambda: f"reserve must be 0 or more, got {reserve}")
        super().__init__(config=config)
        self._qtype, self._reserve = format_of("HiFloat8Cache", qtype), reserve
        self._config = config.get_text_config(decoder=True)

    @property
    def nbytes(self) -> int:
        """All the memory that it holds: codes, scales, room to grow, and any recurrent state."""
        return sum(_bytes_in(vars(layer)) for layer in self.layers)

    def update(
        self, key_states: Tensor, value_states: Tensor, layer_idx: int, *args: Any, **kwargs: Any
    ) -> tuple[Tensor, Tensor]:
        """Appends new tokens to one layer. The model calls this.

        Args:
            key_states: The new keys, as floats [batch, heads, tokens, width].
            value_states: The new values.
            layer_idx: The index of the layer.
            *args: They are passed on to `DynamicCache.update`.
            **kwargs: So are these.

        Returns:
            All the keys and values that attention is to see, rounded.
        """
        new = key_states, value_states
        keys, values = self._append(new, torch.compiler.is_compiling(), layer_idx, args, kwargs)
        if torch.is_grad_enabled() and (key_states.requires_grad or value_states.requires_grad):
            return _with_gradient(keys, key_states), _with_gradient(values, value_states)
        return keys, values

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def _append(
        self, new: tuple[Tensor, Tensor], is_compiled: bool, index: int, args: Any, kwargs: Any
    ) -> list[Tensor]:
        _check.tensor("key_states", new[0])
        _check.tensor("value_states", new[1])
        layer: Any = self.layers[index] if index < len(self.layers) else None
        reserve = 0 if getattr(layer, "is_sliding", False) else self._reserve
        # The CPU is quicker over a few long rows of keys than over many short ones.
        turns_keys = new[0].is_cpu and self._qtype.block_size is None
        coded: Any = [
            Cached(Tokens.of(each, self._qtype, Plan(reserve, is_turned)), each.dtype)
            for each, is_turned in zip(new, (turns_keys, False), strict=True)
        ]
        seen: Any = super().update(*coded, index, *args, **kwargs)
        layer = self.layers[index]
        if not all(isinstance(each, Cached) for each in (*seen, layer.keys, layer.values)):
            raise ValueError(
                f"HiFloat8Cache: layer {index} needs a {type(layer).__name__}, which cannot keep "
                "codes; use the model's own cache"
            )
        has_gradient = torch.is_grad_enabled() and any(each.requires_grad for each in new)
        if new[0].shape[-2] > FEW_QUERIES or has_gradient or not self._reads_codes(is_compiled):
            return [each.tokens.floats(each.dtype) for each in seen]
        return [Attended(each.tokens, each.dtype) for each in seen]

    def _reads_codes(self, is_compiled: bool) -> bool:
        name = compat.attention_implementation(self._config)
        if name in (None, "sdpa", "eager") and not is_compiled:
            return True
        warnings.warn(
            f"HiFloat8Cache: {'compiled' if is_compiled else repr(name)} attention cannot read "
            'codes, so each step makes a float copy of one layer at a time; "sdpa" and "eager" '
            "attention need none outside torch.compile",
            stacklevel=1,
        )
        return False

    def reset(self) -> None:
        """Empties the cache."""
        for layer in self.layers:
            if isinstance(getattr(layer, "keys", None), Cached):  # some releases would zero them
                vars(layer).update(keys=None, values=None, is_initialized=False)
        super().reset()
