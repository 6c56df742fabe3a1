import threading

import pytest
from support.serving import serving


@pytest.fixture
def http(llama, tmp_path):
    with serving(llama, folders=(tmp_path,)) as client:
        yield client


@pytest.fixture
def gate(llama, http):
    """Holds each forward pass until the test lets one through, so that nothing depends on timing."""
    permits, waiting = threading.Semaphore(0), threading.Event()

    def hold(*_):
        waiting.set()
        permits.acquire(timeout=60)

    llama.model.register_forward_pre_hook(hold)
    permits.waiting = waiting
    yield permits
    permits.release(1000)
