"""`rikugan diff`"""

from __future__ import annotations

from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import replace as changed
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from rikugan.cli.options.common import USUAL, Cluster, load, loads_a_model, say, show
from rikugan.cli.options.inputs import USUAL_READING, CorpusOptions, Window, reads_a_corpus, template_options
from rikugan.cli.options.output import Replace, output_folder
from rikugan.core.errors import ArgumentError
from rikugan.core.files import locked
from rikugan.model.loading.options import LoadOptions

if TYPE_CHECKING:
    from rikugan.core.results.result import ProbeResult
    from rikugan.methods.diff.facade import ModelDiff

_TEXT = "A file or folder of text, or hf:owner/dataset. Repeat it for more."
_PROMPTS = "A file of prompts, one to a line or a row, that each end where"


@loads_a_model
@reads_a_corpus
def diff(
    first: Annotated[
        str, typer.Argument(metavar="BASE", help="The model before its fine-tune. Alone, an adapter, to switch off.")
    ],
    tuned: Annotated[str | None, typer.Argument(help="The fine-tuned model. Either may end in @REVISION.")] = None,
    corpus: Annotated[list[str] | None, typer.Option(help=f"{_TEXT} By default a short built-in text.")] = None,
    window: Window = None,
    windows: Annotated[int | None, typer.Option(min=1, help="Stop after this many. By default all.")] = None,
    scan: Annotated[bool, typer.Option(help="Whether to list where their predictions differ most.")] = True,
    top: Annotated[int, typer.Option(min=1, help="How many tokens to list.")] = 10,
    weights: Annotated[bool, typer.Option("--weights", help="List the weights that moved most.")] = False,
    activations: Annotated[bool, typer.Option("--activations", help="List each layer's drift on the corpus.")] = False,
    locate: Annotated[Path | None, typer.Option(help=f"{_PROMPTS} a change shows: find its weights.")] = None,
    undo: Annotated[Path | None, typer.Option(help=f"{_PROMPTS} a habit shows: train it away.")] = None,
    chat: Annotated[bool, typer.Option("--chat", help="Send each prompt of a file as a user's turn.")] = False,
    keep: Annotated[list[str] | None, typer.Option(help=f"What --undo must leave as it is. {_TEXT}")] = None,
    export: Annotated[Path | None, typer.Option(help="A new folder for the model after --undo.")] = None,
    adapter: Annotated[bool, typer.Option("--adapter", help="Export only the change, as a PEFT adapter.")] = False,
    out: Annotated[Path | None, typer.Option(help="A folder for each result and its figure.")] = None,
    replace: Replace = False,
    cluster: Cluster = None,
    reading: CorpusOptions = USUAL_READING,
    loading: LoadOptions = USUAL,
) -> None:
    """Show what a fine-tune changed; and with --undo, remove one habit of it."""
    _require(
        (bool(undo) == bool(keep), "--undo and --keep go together: the prompts of the habit, and text to keep."),
        (undo or not export, "There is nothing to export. Add --undo FILE and --keep FILE."),
        (export or not adapter, "--adapter says what to export. Add --export FOLDER."),
        (locate or undo or not chat, "--chat is for the prompts of --locate and --undo."),
        (scan or not cluster, "Only the scan runs on a cluster. Leave out --no-scan."),
        (scan or weights or activations or locate or undo, "There is nothing to do. Leave out --no-scan."),
        (scan or weights or activations or locate or not out, "There is no result for --out. Use --export."),
        (not (tuned and loading.revision), "--revision could be of either model. Write NAME@REVISION."),
    )
    from rikugan.data.neutral import sample_text
    from rikugan.methods.exporting.folders import require_new_folder

    text = reading.corpus(corpus or [str(sample_text())], window, windows)
    located, undone = (_prompts(file, reading, chat=chat) for file in (locate, undo))
    kept = reading.corpus(keep, None) if keep else None
    steps: dict[str, Callable[[ModelDiff], ProbeResult]] = {
        "scan": lambda d: d.scan(text, top, cluster=cluster),
        "weights": lambda d: d.weights(),
        "activations": lambda d: d.activations(text),
        "locate": lambda d: d.locate(located),
    }
    wanted = [name for name, given in zip(steps, (scan, weights, activations, locate), strict=True) if given]
    files = [f"{name}.{ending}" for name in wanted for ending in ("safetensors", "png")]
    with ExitStack() as stack:
        if export is not None:
            require_new_folder(export, first)
            stack.enter_context(locked(require_new_folder(export, tuned or first)))
        with ExitStack() as results:  # they are kept even if the repair then fails
            folder = out and results.enter_context(output_folder(out, files, replace))
            d = _loaded(first, tuned, loading)
            if corpus is None and (scan or activations):
                say("Reading a short built-in text. A habit shows only where it is set off, so add --corpus FILE.")
            for name in wanted:
                _show(steps[name](d), name, folder)
        if out is not None:
            say(f"Saved {', '.join(files)} in {out}.")
        if undo is not None:
            fix = d.undo(undone, kept)
            show(str(fix.report))
            if export is not None:
                say(f"Wrote {fix.export(export, adapter=adapter)}, and verified it by loading it.")


def _require(*rules: tuple[object, str]) -> None:
    for holds, message in rules:
        if not holds:
            raise ArgumentError(message)


def _prompts(file: Path | None, reading: CorpusOptions, *, chat: bool) -> list[Any]:
    from rikugan.data.prompt_files import read_prompts
    from rikugan.model.inputs.chat import is_chat
    from rikugan.model.inputs.prompts import Prompt

    read = [] if file is None else read_prompts(file, reading.encoding)
    turns: list[Any] = [[{"role": "user", "content": x}] if chat and isinstance(x, str) else x for x in read]
    return [Prompt(x, template_options=template_options(reading.template_option)) if is_chat(x) else x for x in turns]


def _loaded(first: str, tuned: str | None, loading: LoadOptions) -> ModelDiff:
    """--base is of the adapter, which is the last model named."""
    from rikugan import api

    if tuned is None:
        return api.diff(load(first, loading))
    return api.diff(load(first, changed(loading, base=None)), load(tuned, loading))


def _show(result: ProbeResult, name: str, folder: Path | None) -> None:
    from rikugan.store.results import write_result

    show(f"{result}\n")
    if folder is not None:
        write_result(result, folder / f"{name}.safetensors")
        result.plot().savefig(folder / f"{name}.png", dpi=150)
