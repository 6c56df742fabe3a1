"""The least that a spec can say of a model: its embedding, its blocks taken whole, and its head.

They are found by watching one plain pass. If that spec passes the self-check, a refusal can advise it.
"""

from __future__ import annotations

from contextlib import ExitStack
from dataclasses import fields, replace
from typing import Any, NamedTuple

from torch import Tensor, nn
from transformers.models.auto.modeling_auto import MODEL_FOR_MASKED_LM_MAPPING_NAMES

from rikugan.check.diagnosis import list_calls, plain_pass
from rikugan.model.binding.whole import STREAM
from rikugan.model.specs.spec import ModelSpec
from rikugan.model.specs.tasks import LOADERS, TASKS, Task

_CLASSIFIERS: tuple[Task, ...] = ("classify", "classify-text", "classify-tokens")


class _LateCall(NamedTuple):
    module: nn.Module
    given: Tensor
    found: Tensor


def fills_masks(model: Any) -> bool:
    return any(name in MODEL_FOR_MASKED_LM_MAPPING_NAMES.values() for name in _class_names(model))


def of(model: Any, *, writes: bool, takes_cache: bool) -> list[ModelSpec]:
    """One for each way in which it may pool. Its list of blocks must run."""
    if (task := "text" if writes else _task(model)) is None:
        return []
    paths, blocks = {module: path for path, module in model.named_modules()}, next(iter(list_calls(model)))
    calls = _after(model, blocks)
    norm = calls.pop(0).module if calls and _is_norm(calls[0].module) and calls[0].given.ndim == 3 else None
    head = [] if TASKS[task].output == "embedding" else _leading_to_the_last(calls)
    unembed = head.pop() if head and isinstance(head[-1], nn.Linear) else None
    tables = (module for module in paths if isinstance(module, nn.Embedding) and TASKS[task].reads_text)
    embed = next((each for each in tables if each.num_embeddings >= model.config.get_text_config().vocab_size), None)
    spec = ModelSpec(
        name=model.config.model_type,
        model_types=(model.config.model_type,),
        task=task,
        takes_cache=takes_cache,
        embed=paths.get(embed),
        blocks=paths[blocks],
        final_norm=paths.get(norm),
        head=tuple(paths[module] for module in head),
        unembed=paths.get(unembed),
        whole_blocks=True,
    )
    if TASKS[task].output == "embedding":
        return [replace(spec, pooling="mean", output=STREAM)]
    return [replace(spec, pooling=each) for each in (None, "mean", "patch_mean")] if TASKS[task].pooled else [spec]


def advice(spec: ModelSpec) -> str:
    own = (field for field in fields(spec) if getattr(spec, field.name) != field.default)
    return (
        "This spec passes the self-check, and gives the stream between blocks. For heads and neurons, replace "
        "whole_blocks by the paths of a block's parts.\n"
        f"    rk.ModelSpec({', '.join(f'{field.name}={getattr(spec, field.name)!r}' for field in own)})"
    )


def _class_names(model: Any) -> list[str]:
    return [kind.__name__ for kind in type(model).__mro__]


def _task(model: Any) -> Task | None:
    """None for a head that Rikugan doesn't read."""
    if fills_masks(model):
        return "fill-mask"
    names = _class_names(model)
    bare: Task = "embed-image" if model.main_input_name == "pixel_values" else "embed"
    named = (task for task in _CLASSIFIERS for name in names if name.endswith(LOADERS[task].ending))
    return next(named, bare if model.base_model is model else None)


def _is_norm(module: nn.Module) -> bool:
    return "norm" in type(module).__name__.lower()


def _after(model: Any, blocks: nn.Module) -> list[_LateCall]:
    """The outermost norms and modules with weights that run after the last block, in order."""
    calls, begun, inside = list[_LateCall](), list[nn.Module](), {*blocks.modules()}

    def begin(module: nn.Module, args: Any) -> None:
        begun.append(module)

    def end(module: nn.Module, args: Any, output: Any) -> None:
        if module in inside:
            calls.clear()
            begun.clear()
        elif begun and begun[0] is module:
            begun.clear()
            if args and isinstance(args[0], Tensor) and isinstance(output, Tensor):
                calls.append(_LateCall(module, args[0], output))

    with ExitStack() as hooks:
        for module in (each for each in model.modules() if _is_norm(each) or next(each.parameters(), None) is not None):
            hooks.enter_context(module.register_forward_pre_hook(begin))
            hooks.enter_context(module.register_forward_hook(end))
        plain_pass(model)
    return calls


def _leading_to_the_last(calls: list[_LateCall]) -> list[nn.Module]:
    """Without those whose output goes nowhere, such as a pooler's."""
    chain = calls[-1:]
    for call in reversed(calls[:-1]):
        if call.found.untyped_storage().data_ptr() == chain[0].given.untyped_storage().data_ptr():
            chain.insert(0, call)
    return [call.module for call in chain]
