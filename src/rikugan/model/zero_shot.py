"""An image classifier whose classes are texts: the image side of CLIP or SigLIP, under a matrix of their embeddings."""

from __future__ import annotations

import copy
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.modeling_outputs import ImageClassifierOutput

from rikugan.core.errors import ArgumentError
from rikugan.model.binding.binding import Binding
from rikugan.model.inputs import captions
from rikugan.model.loading import origin
from rikugan.model.placement import execution_device
from rikugan.model.specs.spec import ModelSpec
from rikugan.model.weights import parameter

MOST_LABELS = 50_000
TEMPLATE = "a photo of {}"


class ZeroShotClassifier(PreTrainedModel):  # type: ignore[misc]
    """It shares the image side's modules, and gives the whole model's `logits_per_image`."""

    main_input_name = "pixel_values"
    _supports_sdpa = _supports_flash_attn = _supports_flex_attn = True

    def __init__(self, config: Any, whole: Any, classifier: nn.Linear) -> None:
        super().__init__(config)
        self.vision_model, self.classifier = whole.vision_model, classifier
        self.visual_projection = getattr(whole, "visual_projection", None) or nn.Identity()

    def forward(self, pixel_values: Tensor, **options: Any) -> ImageClassifierOutput:
        embedding = self.visual_projection(self.vision_model(pixel_values=pixel_values, **options).pooler_output)
        return ImageClassifierOutput(logits=self.classifier(nn.functional.normalize(embedding, dim=-1)))


def checked_labels(labels: Sequence[str]) -> list[str]:
    names = [] if isinstance(labels, str) else list(labels)
    if not all(isinstance(name, str) for name in names) or not 2 <= len(set(names)) == len(names) <= MOST_LABELS:
        raise ArgumentError(f"The labels are from 2 to {MOST_LABELS:,} different texts, not {labels!r:.80}.")
    return names


def classifier_of(binding: Binding, labels: Sequence[str], template: str) -> tuple[ZeroShotClassifier, ModelSpec]:
    if binding.spec.compares is None:
        raise ArgumentError(
            f"Zero-shot labels need a text tower beside the image's, and {binding.shape.name} has none."
        )
    names = checked_labels(labels)
    if not isinstance(template, str) or "{}" not in template:
        raise ArgumentError(f"The template must hold {{}} where the label goes, and it is {template!r:.80}.")
    whole, spec = binding.model, binding.spec
    texts = nn.functional.normalize(
        captions.embedded(binding, [template.replace("{}", name) for name in names]), dim=-1
    )
    scores_alone = hasattr(whole, "logit_bias")  # it was trained with a sigmoid for each pair
    head = nn.Linear(texts.shape[1], len(names), bias=scores_alone, device="meta")
    head.weight = nn.Parameter(texts * parameter(whole, "logit_scale").float().cpu().exp())
    if scores_alone:
        head.bias = nn.Parameter(parameter(whole, "logit_bias").float().cpu().repeat(len(names)))
    config = copy.deepcopy(whole.config)
    config.id2label, config.label2id = dict(enumerate(names)), {name: index for index, name in enumerate(names)}
    config.name_or_path = f"{binding.shape.name} with {len(names)} labels"
    config.problem_type = "multi_label_classification" if scores_alone else None
    with torch.no_grad():
        head.to(execution_device(binding.parts.unembed.module), binding.dtype)
    steps = (*spec.head, *([spec.unembed] if isinstance(spec.unembed, str) else []), "normalize")
    own = replace(spec, task="classify", head=steps, unembed="classifier", output="logits", compares=None)
    return ZeroShotClassifier(config, whole, head), own


def loaded_classifier(binding: Binding, labels: Sequence[str]) -> tuple[ZeroShotClassifier, ModelSpec]:
    """Of a model that was just loaded. It keeps that name, by which a script or a worker can load it again."""
    classifier, spec = classifier_of(binding, labels, TEMPLATE)
    classifier.config.name_or_path = binding.shape.name
    origin.note_labelled(classifier, binding.model, list(classifier.config.id2label.values()))
    return classifier, spec
