"""`Prober`: a model, and everything that can be done with it."""

from __future__ import annotations

import sys
from collections.abc import Iterator
from typing import TYPE_CHECKING, Any, Unpack

from torch import nn

from rikugan.api.runner import Layers, Many, Runner, Sites
from rikugan.check import CheckReport, check
from rikugan.check.admission import bind
from rikugan.check.capabilities import Description, describe
from rikugan.core.errors import ArgumentError, index_in, whole_number
from rikugan.core.files import PathLike
from rikugan.core.memory import free_memory
from rikugan.core.metrics import Metric, Score
from rikugan.core.positions import PositionsLike
from rikugan.core.results.result import ProbeResult
from rikugan.engine import collecting, gradients, runs, storage
from rikugan.engine.runs import Cancel, Edits
from rikugan.methods.attention.facade import Attention
from rikugan.methods.causal.facade import Causal
from rikugan.methods.causal.inputs.examples import Metrics
from rikugan.methods.causal.sweep.grid import SweepKeywords
from rikugan.methods.causal.variants import Variants, sweep_variants
from rikugan.methods.index import building, locations
from rikugan.methods.index.reading import Index
from rikugan.methods.lenses.facade import Lenses
from rikugan.methods.pruning.facade import Pruning
from rikugan.methods.sae.facade import Dictionaries
from rikugan.methods.steering import stream_control
from rikugan.methods.vectors import SteeringVector
from rikugan.model.inputs.prompts import Input
from rikugan.model.loading.sizing import Estimate
from rikugan.model.specs.spec import ModelSpec
from rikugan.model.weights import LayerWeights, layer_weights
from rikugan.recording.recording import Recording

if TYPE_CHECKING:
    from rikugan.server.background import Server


class Prober(Runner):
    """A model with named sites. The model is never altered: hooks exist only while one of these methods runs."""

    def __init__(
        self, model: Any, processor: Any = None, *, spec: ModelSpec | None = None, revision: str | None = None
    ) -> None:
        """A model of no listed family, or one given a `spec`, is used only if it passes the self-check.

        `revision` is noted in recordings and results; a model in memory doesn't know its own.
        """
        if not isinstance(model, nn.Module) or not hasattr(model, "config"):
            raise ArgumentError(
                f"Prober takes a transformers model, not {type(model).__name__}. To load one by name, use rk.load."
            )
        if isinstance(processor, str):
            raise ArgumentError(f"The processor must be a loaded tokenizer or processor, not the name {processor!r}.")
        model = getattr(model, "_orig_mod", model)  # torch.compile's graphs may not see hooks that come and go
        self.binding = bind(model, processor, spec, revision)

    @property
    def model(self) -> Any:
        return Runner.binding.held_by(self).model  # also of a model that is now refused, so that it can be mended

    @property
    def processor(self) -> Any:
        """The tokenizer, for a text model; otherwise the processor."""
        return Runner.binding.held_by(self).processor

    @property
    def lens(self) -> Lenses:
        """`p.lens.logit()`, `.tuned()`, `.jacobian()`, `.embed()` and `.patchscope()`."""
        return Lenses(self)

    @property
    def attention(self) -> Attention:
        """Profiles, head scores, direct logit attribution, relevance maps, and edits of attention."""
        return Attention(self)

    @property
    def causal(self) -> Causal:
        """Patching, ablation, steering, knockout and circuits."""
        return Causal(self)

    @property
    def sae(self) -> Dictionaries:
        """Sparse autoencoders and transcoders: train or load one, then read and edit its features."""
        return Dictionaries(self.binding)

    @property
    def prune(self) -> Pruning:
        """Score layers, choose some to drop, heal the cuts, evaluate, and export."""
        return Pruning(self.binding)

    def index(self, units: Any, corpus: Any, out: PathLike | None = None, **options: Any) -> Index:
        """What each neuron of a site, or each feature of a dictionary, responds to. The same call resumes.

        `options` are `top`, `samples`, `before`, `after`, `seed`, `rebuild`, `cluster`, `progress` and `cancel`.
        """
        return building.build(self.binding.latest(read=True), units, corpus, out, **options)

    def indexes(self, *elsewhere: PathLike) -> list[Index]:
        """This model's indexes in the data folder, and in any other folders given."""
        return locations.indexes(self.binding.latest(read=True).shape, elsewhere)

    def steering_vector(
        self,
        positive: Any,
        negative: Any,
        layers: Layers = None,
        *,
        positions: PositionsLike = -1,
        bos: bool | None = None,
    ) -> SteeringVector:
        """The mean stream of some prompts minus that of others. Texts are read after BOS, without attention sinks."""
        return SteeringVector.from_contrast(self, positive, negative, layers, positions=positions, bos=bos)

    def sites(self) -> dict[str, str]:
        """Every site's name and its Hugging Face module path, in forward order."""
        return {site.name: path for site, path in self.shape.sites.items()}

    def describe(self) -> Description:
        """Sizes, and which methods work on this model and why the others don't. No forward pass."""
        return describe(self.binding)

    def check(self) -> CheckReport:
        """Prove on this checkpoint that the sites mean what their names say."""
        return check(self.binding)

    def estimate(self, n_tokens: int, sites: Sites | None = None, layers: Layers = None) -> Estimate:
        """The memory that a recording of so many tokens would take."""
        per_position = storage.bytes_per_position(
            self.shape, storage.stored_sites(self.shape, self._names(sites, layers))
        )
        if whole_number(n_tokens, "n_tokens") < 1:
            raise ArgumentError(f"n_tokens is {n_tokens}, but it must be at least 1.")
        advice = "Use fewer tokens, or record less with sites= or layers=."
        return Estimate(f"Recording {n_tokens:,} tokens", n_tokens * per_position, free_memory(), advice)

    def weights(self, layer: int) -> LayerWeights:
        """Copies of a layer's matrices, oriented so that activations multiply from the left."""
        return layer_weights(self.binding, index_in(layer, self.shape.n_layers, "layer", negative=True))

    def control(
        self,
        original: Recording,
        changed: Recording,
        seed: int = 0,
        max_tokens: int | None = None,
        *,
        cancel: Cancel = None,
    ) -> Recording:
        """The branch `changed` again, with the stream moved as far at every layer and token, in a random direction."""
        self._require_own(original)
        self._require_own(changed)
        return runs.last(stream_control(self, original, changed, seed, max_tokens, cancel))

    def collect(
        self,
        inputs: Input | Many,
        sites: Sites,
        positions: PositionsLike = None,
        *,
        edits: Edits = None,
        bos: bool | None = None,
        cancel: Cancel = None,
    ) -> ProbeResult:
        """Sites at the chosen positions of all inputs, along one `token` axis that "example" and "position" index."""
        prompts = self._encode_all(list(inputs) if isinstance(inputs, Iterator) else inputs, bos)
        return collecting.collect(self.binding, prompts, self.shape.matching(sites), positions, edits, cancel)

    def grad(
        self, x: Input, metric: Metric | Score, sites: Sites, *, edits: Edits = None, bos: bool | None = None
    ) -> ProbeResult:
        """d metric / d site, shaped like the site. A plain function gets the logits [pos, vocab]."""
        return gradients.gradients(self.binding, self._encode(x, bos), metric, self.shape.matching(sites), edits)

    def sweep(
        self,
        x: Any,
        variants: Variants,
        metric: Metrics = None,
        *,
        bos: bool | None = None,
        **options: Unpack[SweepKeywords],
    ) -> ProbeResult:
        """The metric under each variant, which is an edit or a list of them: `score` [example, variant].

        A mapping names the variants. Each costs only what lies after its first edit.
        """
        return sweep_variants(self.binding, x, variants, metric, bos, **options)

    def serve(
        self,
        rec: Recording | None = None,
        *,
        host: str = "127.0.0.1",
        port: int | None = None,
        token: str | None = None,
        open_browser: bool = True,
        block: bool | None = None,
    ) -> Server:
        """Open the page on this model, and on `rec` if given.

        In a notebook or a shell it returns at once. In a script it blocks until Ctrl+C, unless `block=False`.
        Clients need `token`, or else `RIKUGAN_TOKEN`, or else one that is made for you. It is in the server's `url`.
        """
        from rikugan.server.background import Server
        from rikugan.server.settings import Settings

        settings = Settings(host=host, port=port, token=token, open_browser=open_browser)
        server = Server(self, None if rec is None else self.attach(rec), settings)
        print(f"Rikugan is at {server.url}", flush=True)
        if block is None:
            block = not (hasattr(sys, "ps1") or sys.flags.interactive or "ipykernel" in sys.modules)
        if block:
            server.wait()
        return server

    def __repr__(self) -> str:
        shape = self.shape
        return (
            f"<Prober of {shape.name}: {shape.family}, {shape.n_layers} layers, {shape.dtype}, {self.binding.device}>"
        )
