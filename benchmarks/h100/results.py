"""The times of one run, in microseconds."""

from dataclasses import dataclass, field

BF16, VLLM, READ = "BF16, PyTorch", "TurboQuant aos, vLLM", "Plain read"


@dataclass
class Results:
    machine: str
    # By kvq format or peer, and then by shape or number of tokens.
    decodes: dict[str, dict[str, float]] = field(default_factory=dict)
    stores: dict[str, dict[int, float]] = field(default_factory=dict)
    # By kvq format: a ragged batch, and an even one with as many tokens.
    ragged: dict[str, tuple[float, float]] = field(default_factory=dict)
    # By kvq format: several query tokens, by shape.
    speculative: dict[str, dict[str, float]] = field(default_factory=dict)
    # By kvq format, and BF16.
    with_sinks: dict[str, float] = field(default_factory=dict)

    def speedup(self, name: str, shape: str, over: str = BF16) -> float:
        return self.decodes[over][shape] / self.decodes[name][shape]
