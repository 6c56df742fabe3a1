"""What a model reads and what it gives. Methods ask these traits, and never the task's name."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal, NamedTuple

Task = Literal[
    "text",
    "vision-language",
    "classify",
    "fill-mask",
    "classify-text",
    "classify-tokens",
    "embed",
    "embed-image",
    "seq2seq",
]
Output = Literal["next_token", "token", "token_class", "class", "embedding"]


@dataclass(frozen=True)
class Traits:
    noun: str
    """For messages: "It is …"."""
    output: Output
    """What a row of logits is about: the token after a position, the token at it, that token's class, the whole
    input's class, or the dimensions of the whole input's embedding."""
    reads_text: bool = True
    reads_images: bool = False
    causal: bool = False
    """Whether no position sees a later one. Then a prefix can be run alone, and position 0 is an attention sink."""
    generates: bool = False

    @property
    def pooled(self) -> bool:
        """Whether there is one row of logits for the whole input. It is reported at position 0."""
        return self.output in ("class", "embedding")

    @property
    def gives_words(self) -> bool:
        """Whether the logits are over the tokenizer's vocabulary."""
        return self.output in ("next_token", "token")


TASKS: dict[Task, Traits] = {
    "text": Traits("a language model", "next_token", causal=True, generates=True),
    "vision-language": Traits("a vision-language model", "next_token", reads_images=True, causal=True, generates=True),
    "classify": Traits("an image classifier", "class", reads_text=False, reads_images=True),
    "seq2seq": Traits("an encoder-decoder", "next_token", generates=True),
    "fill-mask": Traits("a masked language model", "token"),
    "classify-text": Traits("a text classifier", "class"),
    "classify-tokens": Traits("a token classifier", "token_class"),
    "embed": Traits("a text embedding model", "embedding"),
    "embed-image": Traits("an image embedding model", "embedding", reads_text=False, reads_images=True),
}


class AutoClass(NamedTuple):
    name: str
    """The class of transformers that loads such a model."""
    ending: str
    """How the name of the model's own class ends."""


LOADERS: dict[Task, AutoClass] = {
    "text": AutoClass("AutoModelForCausalLM", "ForCausalLM"),
    "vision-language": AutoClass("AutoModelForImageTextToText", "ForConditionalGeneration"),
    "classify": AutoClass("AutoModelForImageClassification", "ForImageClassification"),
    "seq2seq": AutoClass("AutoModelForSeq2SeqLM", "ForConditionalGeneration"),
    "fill-mask": AutoClass("AutoModelForMaskedLM", "ForMaskedLM"),
    "classify-text": AutoClass("AutoModelForSequenceClassification", "ForSequenceClassification"),
    "classify-tokens": AutoClass("AutoModelForTokenClassification", "ForTokenClassification"),
    "embed": AutoClass("AutoModel", "Model"),
    "embed-image": AutoClass("AutoModel", "Model"),
}
