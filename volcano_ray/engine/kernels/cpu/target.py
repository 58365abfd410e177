"""The CPU that Numba compiles for, and the tile of sums that fills its registers."""

from numba import config
from numba.core.codegen import get_host_cpu_features

FEATURES: str = get_host_cpu_features() if config.CPU_FEATURES is None else config.CPU_FEATURES


def has(feature: str) -> bool:
    return f"+{feature}" in FEATURES.split(",")


# LANES float32s fill a register. The tile is ROWS by WIDTH, and leaves registers for its operands.
if has("avx512bw"):
    LANES, ROWS, WIDTH = 16, 8, 32
elif has("avx2"):
    LANES, ROWS, WIDTH = 8, 6, 16
else:  # Arm's Neon
    LANES, ROWS, WIDTH = 4, 6, 16
