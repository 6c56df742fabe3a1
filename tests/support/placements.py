"""The ways in which users hold a model: on one device, split over two, or partly offloaded."""

import weakref

import torch
from accelerate import dispatch_model

PLACEMENTS = ("one", "split", "offloaded", "mps")
""""mps" is one simulated device under MPS's rules."""


def device_map(model, placement, kind):
    """As `device_map="auto"` would make it, with the first block on the first device of that kind."""
    lists = [(name, each) for name, each in model.named_modules() if isinstance(each, torch.nn.ModuleList)]
    path, blocks = max(lists, key=lambda found: sum(weight.numel() for weight in found[1].parameters()))
    first = f"{kind}:0"
    middle, last = ("cpu", "disk") if placement == "offloaded" else (f"{kind}:1", f"{kind}:1")
    places = {f"{path}.{layer}": (first, middle, last)[min(layer, 2)] for layer in range(len(blocks))}
    on_first = set()

    def visit(module, prefix, place):
        own = (*module.named_parameters(recurse=False), *module.named_buffers(recurse=False))
        places.update({prefix + name: first for name, _ in own})
        for name, child in module.named_children():
            if prefix + name == path:
                place = last
            elif path.startswith(f"{prefix}{name}."):
                place = visit(child, f"{prefix}{name}.", place)
            else:
                weights = set(map(id, child.parameters()))
                places[prefix + name] = first if weights & on_first else place  # a tied head stays with the embedding
                on_first.update(weights if place == first else ())
        return place

    visit(model, "", first)
    return places


def place(model, placement, kind, folder):
    """Move a model. Offloaded weights are written to `folder`."""
    if placement in ("one", "mps"):
        return model.to(kind)
    places = device_map(model, placement, kind)
    # accelerate knows tied weights by their addresses, which must not pass to other tensors.
    weakref.finalize(model, list.clear, list(model.cpu().parameters()))
    return dispatch_model(model, places, offload_dir=folder, skip_keys=model._skip_keys_device_placement)
