"""The check that scores add up: what leaves each block is what entered it, plus that block's biases.

An operation with no rule, or one that cuts the signal, breaks that. It is then found in the graph, and named.
"""

from __future__ import annotations

import re
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from rikugan.core.errors import UnsupportedModelError
from rikugan.core.results.notices import CodedText

_ROUNDING = {"float64": 1e-4, "float32": 1e-3, "float16": 1e-2, "bfloat16": 8e-2}
"""What rounding may lose in one block, as a share of the size of the terms that are summed."""
_TOLERABLE = 0.02
"""The share of the scores that may be unaccounted for beyond that, with a notice."""
_LINEAR = re.compile(
    r"(_Replaced|Add|Sub|Rsub|Neg|Mul|Div|Mm|Bmm|Addmm|Baddbmm|Linear|Convolution|Sum|Mean|Cumsum|View|UnsafeView|"
    r"Reshape|ReshapeAlias|Alias|AsStrided|Clone|ToCopy|Copy|CopySlices|T|Transpose|Permute|Expand|Repeat|Squeeze|"
    r"Unsqueeze|Slice|Select|Split|SplitWithSizes|Unbind|Cat|Stack|Where|MaskedFill|MaskedScatter|Index|IndexPut|"
    r"IndexSelect|IndexAdd|IndexCopy|Gather|Scatter|ConstantPadNd|LinalgSolveTriangular|ScaledDotProduct\w+)$"
)
"""The nodes that are never the cause."""


def imbalance(streams: Tensor, seeded: Tensor, entering: Tensor, rounding: str) -> tuple[int, float] | None:
    """The block that loses or gains the most, and the share of the scores that is unaccounted for in all.

    Args:
        streams: [block, 2]: `sum_and_size` of the stream after each block. The final norm's is zero.
        seeded: [block, 2]: the same of the seeds that start in each.
        entering: [block]: what tokens and biases add in each.
    """
    leaving = streams + seeded
    before = torch.cat([torch.zeros_like(streams[:1]), streams[:-1]])
    allowed = _ROUNDING[rounding] * (leaving[:, 1] + before[:, 1] + entering.abs() * _ROUNDING[rounding])
    lost = leaving[:, 0] - before[:, 0] - entering
    beyond = lost.abs() > allowed
    total = lost[beyond].sum().abs()  # a path that goes round the stream is lost in one block and found in another
    if total <= allowed[beyond].sum():
        return None
    return int((lost.abs() * beyond).argmax()), float(total / (leaving[:, 0].abs().max() + leaving[:, 1].max()))


def unruled(node: Any, ends: Mapping[int, Any]) -> set[str]:
    """The operations with no rule between this node and the end of the block before."""
    seen, waiting, found = {*ends.values()}, [node], set[str]()
    while waiting:
        name = re.sub(r"^.*::|Backwards?\d*$", "", (node := waiting.pop()).name())
        if not _LINEAR.match(name) and name != "AccumulateGrad":
            found.add(name)
        following = {each for each, _ in node.next_functions if each is not None} - seen
        seen |= following
        waiting += following
    return found


def notice_of(where: str, share: float, without_rule: set[str], cutting: set[str]) -> str:
    """Raises `UnsupportedModelError` unless the share is small."""
    causes = []
    if without_rule:
        causes.append(f"There is no linear rule for {', '.join(sorted(without_rule))}.")
    if cutting:
        causes.append(f"No gradient passes through {', '.join(sorted(cutting))}, whose result is added there.")
    cause = " ".join(causes) or "A hook or an edit may change values there where autograd doesn't see it."
    text = f"The scores don't add up in {where}: {share:.1%} of their size is unaccounted for. {cause}"
    if share > _TOLERABLE:
        raise UnsupportedModelError(
            f"{text} They would be wrong, so this can't be explained. Leave out the edit, hook or fused kernel that "
            "does it. Patching and ablation need no such rule."
        )
    return CodedText("not_conserved", text)
