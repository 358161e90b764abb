"""What `convert` or `freeze` did."""

import dataclasses


def shown_name(layer: str) -> str:
    return "".join(char if char.isprintable() else "?" for char in layer) or "(the model)"


@dataclasses.dataclass(frozen=True, repr=False)
class ConversionReport:
    """Says which layers `convert` or `freeze` took, and why it left the others.

    It prints as a table. `enable_8bit_all_gather` and `enable_expert_parallel` return one too.

    Attributes:
        converted: The names of the layers that were taken. The model itself has the name `""`.
        skipped: A dict from each other layer's name to the reason.
        notes: A dict from a layer's name to any way in which it differs from what was asked for.
        share: The fraction of the model's matmul weights that are now in 8 bits. Convolutions are
            counted, and embeddings, heads, routers and adapters are not. It is `None` in the
            reports of `lowp_ops.distributed`.

    Example:
        >>> model = torch.nn.Sequential(torch.nn.Linear(8, 24), torch.nn.Linear(24, 8))
        >>> lowp_ops.convert(model, filter=lambda name, module: name == "0")
        Layer  Result
        0      converted
        1      skipped: left out by filter
        1 converted, 1 skipped
        50.0% of the matmul weights are in HiF8
    """

    converted: list[str]
    skipped: dict[str, str]
    notes: dict[str, str] = dataclasses.field(default_factory=dict)  # on converted layers
    share: float | None = None  # of the weights in HiF8; embeddings, heads, routers, adapters aside
    _format: str = "HiF8"  # what the table calls it

    def __repr__(self) -> str:
        rows = [("Layer", "Result")]
        notes = {name: f", with {note}" for name, note in self.notes.items()}
        rows += [
            (name or "(the model)", "converted" + notes.get(name, "")) for name in self.converted
        ]
        rows += [(name or "(the model)", f"skipped: {why}") for name, why in self.skipped.items()]
        width = max(len(name) for name, _ in rows)
        lines = [f"{name:<{width}}  {result}" for name, result in rows]
        lines.append(f"{len(self.converted)} converted, {len(self.skipped)} skipped")
        if self.share is not None:
            lines.append(f"{self.share:.1%} of the matmul weights are in {self._format}")
        return "\n".join(lines)
