"""The self-check: proof, on the user's own checkpoint, that the sites mean what their names say."""

from rikugan.check.report import CheckReport, CheckRow
from rikugan.check.suite import check

__all__ = ["CheckReport", "CheckRow", "check"]
