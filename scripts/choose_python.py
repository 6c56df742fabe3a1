"""Print the Python to make `.venv` from: this one, unless it is a slow build and the system has the same version.

pyenv compiles Python without optimisation by default. A distribution's build imports torch in a quarter less time.
"""

import subprocess
import sys
import sysconfig
from pathlib import Path


def chosen() -> str:
    system = Path(f"/usr/bin/python{sys.version_info.major}.{sys.version_info.minor}")
    optimised = "--enable-optimizations" in (sysconfig.get_config_var("CONFIG_ARGS") or "")
    if sys.platform != "linux" or optimised or not system.exists():
        return sys.executable
    makes_venvs = subprocess.run([system, "-c", "import ensurepip"], capture_output=True, check=False).returncode == 0
    return str(system) if makes_venvs else sys.executable


if __name__ == "__main__":
    print(chosen())
