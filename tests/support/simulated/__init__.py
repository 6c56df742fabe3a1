"""An accelerator for a machine that has none: "fake:0" and "fake:1" compute on the CPU and keep CUDA's rules.

They refuse tensors of two devices in one operation, `.numpy()` and a CPU generator, and they run out of memory. A copy
to the host that doesn't block holds rubbish until its device is waited for. `rules` has what differs between real
devices, and `counting` counts the work. There are no real kernels or timings.

Importing this registers a backend and patches torch for the whole process, so only tests/devices does.
"""

from . import backend
from .counts import counting
from .memory import allocators
from .settings import NAME, rules

__all__ = ["NAME", "allocators", "counting", "rules"]

backend.register()
