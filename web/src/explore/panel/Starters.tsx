/** What the panel offers when nothing is selected: examples and replays. */

import type { ReactNode } from "react";

import { examplesFor, inTurn } from "../commands/tour";
import { quote } from "../../charts/text";
import { shownWhy } from "../../why/state/select";
import { mayReplacePrompt } from "../PromptBox";
import { Action } from "../../shell/widgets/controls";
import { useFields, useSelect } from "../../shell/widgets/useFields";
import { layerOf } from "../state/select";

const TWO_ROWS = "Each layer is two rows: attention, and the MLP above it.";
const OWN_ROWS = "A layer has a row for its attention or mixer and one for its MLP, of those that it has.";
const HINTS = {
  1:
    TWO_ROWS +
    " Click a cell to inspect it. Scroll or pinch to zoom into a layer, and on into its neurons or a head. Drag to turn.",
  2: "An arc joins a token to one that a head attends to. Of more than 16 heads, the eight around the selected one have arcs. Click a head or a neuron to inspect it, and double-click to go there.",
  3: "Hover for a number, and click to inspect. Scroll or pinch to zoom out to the layer.",
};

export function Examples(): ReactNode {
  const { status } = useFields("status");
  const examples = status ? examplesFor(status) : [];
  if (!examples.length) return null;
  return (
    <section aria-label="Examples">
      <header>
        <h2>Try an example</h2>
      </header>
      <div className="row wrap">
        {examples.map(({ title, lines }) => (
          <Action
            key={title}
            line={lines.join("; ")}
            perform={() => void (mayReplacePrompt() && inTurn(lines, "click"))}
          >
            {title}
          </Action>
        ))}
      </div>
    </section>
  );
}

export function Starters(): ReactNode {
  const { omitted, replays } = useFields("omitted", "replays");
  const hint = useSelect((state) => {
    const { view, features, display, why } = state;
    const drawsWhy = shownWhy(state) && (why.view === "graph" || (view.level === 1 && display.colour === "circuit"));
    if (features.open || drawsWhy) return null;
    const { no_attention, no_neurons } = layerOf(state) ?? {};
    if (view.level === 2 && no_attention) return [no_attention, no_neurons].filter(Boolean).join(" ");
    const halved = state.loaded?.info.model.layers.some(({ lacks }) => lacks);
    return halved ? HINTS[view.level].replace(TWO_ROWS, OWN_ROWS) : HINTS[view.level];
  });
  return (
    <>
      <Examples />
      {replays.length > 0 && (
        <section aria-label="Replays">
          <header>
            <h2>Replays</h2>
          </header>
          <div className="row wrap">
            {replays.map(({ title, url }) => (
              <Action key={url} line={`replay ${quote(url)}`}>
                {title}
              </Action>
            ))}
          </div>
        </section>
      )}
      <section className="faint">
        {hint && <p>{hint}</p>}
        {omitted.map((line) => (
          <p key={line}>{line}</p>
        ))}
      </section>
    </>
  );
}
