"""The corpus for a job that was given none: seeded text that the model writes itself."""

from __future__ import annotations

from collections.abc import Iterator

from rikugan.core.errors import ArgumentError, PromptError, at_least, whole_number
from rikugan.core.limits import MOST_ITEMS
from rikugan.core.progress import stop_if_cancelled
from rikugan.data.corpus import Corpus, Window
from rikugan.engine import runs
from rikugan.engine.capture import after_bos
from rikugan.model import sites
from rikugan.model.binding.binding import Binding
from rikugan.model.inputs.prompts import Encoded
from rikugan.model.sites import Site
from rikugan.recording.recipe import Sampling

_OPENINGS = ("The", "In", "When", "She", "A", "Why", "Scientists", "It", "We", "def", "After", "How", "My", "During")
_QUESTIONS = ("Tell me a short story.", "Explain something from science.", "Give me some advice.", "Describe a place.")
_CHAT_EVERY = 4
Written = dict[tuple[str, str, int, int, int], Window]


class SampledCorpus(Corpus):
    """Text that the model writes itself, for a job that has no corpus.

    Window n depends only on the seed and n. With a chat template, every fourth is a chat.

    Args:
        n_windows: How many windows to sample.
        window: Tokens in each. By default what the job that reads the corpus prefers.
        seed: For sampling.
        cancel: A `threading.Event` that stops the work once it is set.
        written: A dict that corpora share, so that each window is sampled only once.

    Example:
        >>> p.prune.block_influence(rk.SampledCorpus(2, window=8))
    """

    def __init__(
        self,
        n_windows: int,
        window: int | None = None,
        seed: int = 0,
        cancel: runs.Cancel = None,
        written: Written | None = None,
    ) -> None:
        super().__init__([], window, at_least(n_windows, 1, "The number of sampled windows", MOST_ITEMS))
        self._seed = whole_number(seed, "seed")
        self._cancel = cancel
        self._written = {} if written is None else written

    @property
    def description(self) -> str:
        return f"text sampled from the model itself (seed {self._seed})"

    def count(self, binding: Binding, window: int, *, least: int = 1) -> int | None:
        return self.max_windows

    def _windows(self, binding: Binding, size: int) -> Iterator[Window]:
        if not binding.traits.generates:
            raise ArgumentError(f"{binding.shape.name} is {binding.traits.noun}, so it writes no text. Give a corpus.")
        for number in range(self.max_windows or 0):
            key = (binding.shape.fingerprint, binding.shape.dtype, self._seed, size, number)
            if key not in self._written:
                self._written[key] = self._sample(binding, size, number)
            yield self._written[key]

    def _sample(self, binding: Binding, size: int, number: int) -> Window:
        keep, prompt = (Site(binding.shape.n_layers - 1, sites.RESID_POST).name,), _opening(binding, number, size)
        sampling = Sampling(size - len(prompt.ids), 1.0, self._seed * 1_000_003 + number, top_p=0.95)
        *_, written = runs.generate(binding, prompt, sampling, None, keep, self._cancel)
        stop_if_cancelled(self._cancel)  # a cancelled generation ends early, without an error
        return written.recipe.token_ids


def _opening(binding: Binding, number: int, size: int) -> Encoded:
    question = [{"role": "user", "content": _QUESTIONS[number // _CHAT_EVERY % len(_QUESTIONS)]}]
    for x in (*[question] * (number % _CHAT_EVERY == _CHAT_EVERY - 1), _OPENINGS[number % len(_OPENINGS)]):
        try:
            prompt = after_bos(binding, x)
        except PromptError:  # no template, or no tokenizer
            continue
        if len(prompt.ids) < size * 0.75:
            return prompt
    return Encoded((number % binding.shape.vocab_size,))
