"""A lens's result: the top word at each layer and token, and a token's rank by depth."""

from __future__ import annotations

from matplotlib.figure import Figure
from matplotlib.ticker import MaxNLocator, ScalarFormatter

from rikugan.core.errors import ArgumentError, index_in
from rikugan.core.results.result import ProbeResult
from rikugan.core.text import visible
from rikugan.plots.heatmap import name_ticks
from rikugan.plots.picking import of_example

_MOST_WORDED_COLUMNS = 32
_LONGEST_WORD = 11


def plot_grid(result: ProbeResult, example: int = 0, quantity: str | None = None) -> Figure:
    """Colour is the top word's score. Past 32 tokens there is no room for the words themselves.

    With a `quantity`, "rank" or the lens's score, it is that of the first tracked token.
    """
    if quantity is not None:
        return _tracked_grid(result, example, quantity)
    quantity, names = result.metadata["quantity"], result.metadata["vocabulary"]
    tokens = _tokens(result, example)
    ids, scores = (of_example(result, name, example)[:, : len(tokens), 0] for name in ("top_ids", f"top_{quantity}"))
    worded = len(tokens) <= _MOST_WORDED_COLUMNS
    size = (max(5, 2.2 + 0.85 * len(tokens)) if worded else 12, 1.8 + 0.27 * len(ids))
    figure = Figure(figsize=size, layout="constrained")
    plot = figure.subplots()
    image = plot.imshow(scores.float().numpy(), aspect="auto", origin="lower", cmap="viridis", vmin=0, vmax=1)
    figure.colorbar(image, label=f"{'probability' if quantity == 'probs' else 'cosine'} of the top token")
    for row, (row_ids, row_scores) in enumerate(zip(ids.tolist(), scores.tolist(), strict=True) if worded else ()):
        for column, (token, score) in enumerate(zip(row_ids, row_scores, strict=True)):
            word = visible(names.get(str(token), "NaN"))
            word = word if len(word) <= _LONGEST_WORD else f"{word[: _LONGEST_WORD - 1]}…"
            colour = "white" if score < 0.6 else "black"
            plot.text(column, row, word, ha="center", va="center", size=8, color=colour, parse_math=False)
    plot.set(ylabel="layer", xlabel="token")
    plot.set_yticks(range(len(ids)), result.labels["layer"])
    name_ticks(plot.xaxis, tokens, rotation=0 if worded else 90)
    plot.set_title(_title(result), parse_math=False)
    return figure


def _tracked_grid(result: ProbeResult, example: int, quantity: str) -> Figure:
    if quantity not in (known := ("rank", result.metadata["quantity"])):
        raise ArgumentError(f"quantity is {quantity!r}, but it must be {known[0]!r} or {known[1]!r}.")
    tokens = _tokens(result, example)
    values = of_example(result, quantity, example)[:, : len(tokens), 0].float()
    word = visible(result.metadata["vocabulary"][str(int(of_example(result, "token_id", example)[0]))])
    figure = Figure(figsize=(min(12, max(5, 2.2 + 0.5 * len(tokens))), 1.8 + 0.27 * len(values)), layout="constrained")
    plot = figure.subplots()
    palette, scale = ("viridis_r", "log") if quantity == "rank" else ("viridis", "linear")
    image = plot.imshow(values.numpy(), palette, scale, aspect="auto", origin="lower")
    figure.colorbar(image, label=f"{'probability' if quantity == 'probs' else quantity} of {word}")
    plot.set(ylabel="layer", xlabel="token", title=_title(result))
    plot.set_yticks(range(len(values)), result.labels["layer"])
    name_ticks(plot.xaxis, tokens, rotation=90)
    return figure


def plot_rank(result: ProbeResult, position: int = -1, example: int = 0) -> Figure:
    """The tracked tokens at one of the positions that were read, by default the last."""
    tokens = _tokens(result, example)
    read = of_example(result, "position", example)[: len(tokens)].tolist()
    if position >= 0 and position not in read:
        raise ArgumentError(f"Position {position} was not read. The lens read {read[0]} to {read[-1]}.")
    column = read.index(position) if position >= 0 else index_in(position, len(read), "position", negative=True)
    layers, order = result["layer"].sort()
    figure = Figure(figsize=(7, 4), layout="constrained")
    plot = figure.subplots()
    ranks = of_example(result, "rank", example)[order, column].float()
    lines = plot.plot(layers, ranks.masked_fill(ranks < 1, float("nan")), marker="o")
    tracked = of_example(result, "token_id", example).tolist()
    names = [visible(result.metadata["vocabulary"][str(token)]) for token in tracked]
    for text in plot.legend(lines, names).get_texts():
        text.set_parse_math(False)
    plot.set(yscale="log", xlabel="layer", ylabel="rank in the vocabulary")
    plot.set_ylim(max(10, 1.5 * float(ranks.max())), 0.8)
    plot.yaxis.set_major_formatter(ScalarFormatter())
    plot.xaxis.set_major_locator(MaxNLocator(integer=True))
    plot.set_title(f"{_title(result)}, at {visible(tokens[column])}", parse_math=False)
    return figure


def plot_divergence(result: ProbeResult) -> Figure:
    figure = Figure(figsize=(7, 4), layout="constrained")
    plot, layers = figure.subplots(), list(map(int, result.labels["layer"]))
    plot.plot(layers, result["logit_kl"], marker="o", label="logit lens")
    plot.plot(layers, result["kl"], marker="o", label=f"{result.metadata['lens']} lens")
    plot.set(xlabel="layer", ylabel="KL(final ‖ lens), nats a token", ylim=(0, None))
    plot.xaxis.set_major_locator(MaxNLocator(integer=True))
    plot.legend()
    return figure


def _tokens(result: ProbeResult, example: int) -> list[str]:
    each = result.metadata.get("tokens") or [result.labels["pos"]]
    return each[index_in(example, len(each), "example", negative=True)]


def _title(result: ProbeResult) -> str:
    count = result.metadata.get("n_prompts")
    return f"{result.metadata['lens'].capitalize()} lens" + f" of {count} prompts" * bool(count)
