"""The processor that code is generated for."""

from __future__ import annotations

from functools import cache
from typing import NamedTuple

from llvmlite import binding


class Target(NamedTuple):
    triple: str
    cpu: str
    features: str

    def has(self, feature: str) -> bool:
        return f"+{feature}" in self.features.split(",")

    @property
    def is_arm(self) -> bool:
        return self.triple.startswith(("aarch64", "arm64"))

    @property
    def lanes(self) -> int:
        """The float32 elements in a vector register."""
        return 16 if self.has("avx512f") else 8 if self.has("avx") else 4

    @property
    def registers(self) -> int:
        return 32 if self.has("avx512f") or self.is_arm else 16

    @property
    def has_byte_products(self) -> bool:
        """Whether one instruction sums the products of four unsigned and four signed bytes."""
        return self.has("avx512vnni" if self.lanes == 16 else "avxvnni")


@cache
def host() -> Target:
    features = binding.get_host_cpu_features().flatten()
    return Target(binding.get_process_triple(), binding.get_host_cpu_name(), features)
