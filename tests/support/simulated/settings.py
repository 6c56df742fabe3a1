"""What differs between real devices."""

from dataclasses import dataclass

NAME = "fake"
DEVICE_COUNT = 2


@dataclass
class Rules:
    mps: bool = False
    """As on Apple's devices: float64 is refused, `is_cuda` is false, and every copy to the host blocks."""
    rounding: bool = False
    """Products are summed in an order that depends on their shape, as cuBLAS's are."""
    tf32: bool = False
    """Products keep 10 bits of their float32 inputs."""
    memory: int = 16 * 10**9
    """The bytes that each device has."""


rules = Rules()
