"""Rikugan: a debugger for transformers. Start with `rk.load("gpt2")`.

The public names are listed in `__init__.pyi`. Each is imported on first use, so that `rikugan --help` doesn't wait for
torch.
"""

import lazy_loader

__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
