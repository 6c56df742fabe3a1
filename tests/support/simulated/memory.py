"""Each device's memory. As in PyTorch's caching allocator, what tensors free stays reserved until it is emptied."""

import weakref

import torch

from .settings import DEVICE_COUNT, rules


class Allocator:
    def __init__(self):
        self.allocated = self._reserved = self.peak = 0
        self._storages = {}

    @property
    def reserved(self):
        return max(self.allocated, min(self._reserved, rules.memory))  # a test may have taken memory away

    def take(self, tensor):
        storage = tensor.untyped_storage()
        if (key := id(storage)) in self._storages:
            return
        size = storage.nbytes()
        if self.allocated + size > rules.memory:
            raise torch.OutOfMemoryError(f"CUDA out of memory. Tried to allocate {size} bytes.")
        self._storages[key] = weakref.ref(storage, lambda _: self._free(key, size))
        self.allocated += size
        self._reserved, self.peak = max(self._reserved, self.allocated), max(self.peak, self.allocated)

    def _free(self, key, size):
        del self._storages[key]
        self.allocated -= size

    def free_and_total(self):
        return max(0, rules.memory - self.reserved), rules.memory

    def empty_cache(self):
        self._reserved = self.allocated

    def reset_peak(self):
        self.peak = self.allocated


allocators = [Allocator() for _ in range(DEVICE_COUNT)]
