"""How to train. The defaults are the Volcano paper's."""

from dataclasses import dataclass

from volcano_ray.core.settings import check_range

SPEED_ONLY = ("gradient_checkpointing", "pack_tokens", "save_steps")
WEIGHT = "weight"  # the column in which a record carries its tokens' weight in the loss


@dataclass(frozen=True, kw_only=True)
class Recipe:
    batch_size: int = 128  # records in a step, over all workers
    learning_rate: float | None = None
    epochs: int = 1
    warmup_ratio: float = 0.03
    weight_decay: float = 0.0
    max_length: int = 2048
    lora: bool = False
    lora_rank: int = 128
    seed: int = 0
    offload: bool = False
    gradient_checkpointing: bool = True
    pack_tokens: int | None = None
    save_steps: int | None = None

    def __post_init__(self) -> None:
        for name in ("batch_size", "epochs", "max_length", "lora_rank", "save_steps"):
            check_range(name, getattr(self, name), 1)
        for name in ("learning_rate", "weight_decay", "pack_tokens"):
            check_range(name, getattr(self, name), 0)
        check_range("warmup_ratio", self.warmup_ratio, 0, 1)

    @property
    def peak_rate(self) -> float:
        if self.learning_rate is not None:
            return self.learning_rate
        return 2e-4 if self.lora else 2e-5  # LLaVA-1.5's rate for LoRA

    def pack_limit(self, device: str) -> int:
        """Attention's cost grows with a pack, and on a GPU so does the gain on ZeRO's traffic."""
        if self.pack_tokens is not None:
            return self.pack_tokens
        return 4096 if device == "cuda" else 1024

    def steps_between_saves(self, steps: int) -> int:
        return self.save_steps or min(200, max(10, steps // 5))
