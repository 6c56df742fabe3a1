"""The example of a user's method, and a registry that forgets it afterwards."""

from contextlib import contextmanager
from unittest import mock

from rikugan.methods.registry import catalog
from support.manual import ROOT

EXAMPLE = ROOT / "examples" / "stream_norms.py"


@contextmanager
def own_registry():
    """One with only the built-in methods."""
    built_in = {method.name: method for method in catalog.all_methods() if method.built_in}
    with mock.patch.object(catalog, "_METHODS", built_in):
        yield
