"""What `convert` did."""

import dataclasses


@dataclasses.dataclass(frozen=True, repr=False)
class ConversionReport:
    """The names of the converted layers, and the reason for each that was skipped."""

    converted: list[str]
    skipped: dict[str, str]

    def __repr__(self) -> str:
        rows = [("Layer", "Result")]
        rows += [(name or "(the model)", "converted") for name in self.converted]
        rows += [(name or "(the model)", f"skipped: {why}") for name, why in self.skipped.items()]
        width = max(len(name) for name, _ in rows)
        lines = [f"{name:<{width}}  {result}" for name, result in rows]
        return "\n".join([*lines, f"{len(self.converted)} converted, {len(self.skipped)} skipped"])
