/** Prune's side panel: the selected layer, the search, the evaluation, and the provenance. */

import { type ReactNode, useState } from "react";

import { count, SCORE_NAMES } from "../picture/damage";
import { number } from "../../charts/text";
import { benchOf, mostRemovable, ranked, scoresOf } from "../state/select";
import { type Bench, SCORES } from "../state/types";
import { useSelect } from "../../shell/widgets/useFields";
import { Do, perform } from "../input";
import { Pending } from "../Pending";
import { Distilling } from "./Distilling";
import { Evaluation } from "./Evaluation";
import { Pairs } from "./Pairs";
import { Provenance } from "./Provenance";
import { Sample } from "./Sample";

function LayerActions({ bench, layer }: { bench: Bench; layer: number }): ReactNode {
  if (bench.held) {
    return (
      <>
        <Do line="prune drop" hint="Enter" className="primary">
          Drop in the tray
        </Do>
        <Do line="prune cancel" hint="Esc">
          Put back
        </Do>
      </>
    );
  }
  if (bench.subject.fixed.includes(layer)) return <span className="faint">can't be removed</span>;
  const [line, hint, title] = bench.plan.drop.includes(layer)
    ? ["restore", "R", "Restore"]
    : ["hold", "Enter", "Pick up"];
  return (
    <Do line={`prune ${line} ${layer}`} hint={hint}>
      {title}
    </Do>
  );
}

function Selected({ bench, layer }: { bench: Bench; layer: number }): ReactNode {
  const scores = useSelect((state) => SCORES.map((kind) => scoresOf(state, kind)));
  const parameters = useSelect((state) => state.prunable?.layer_parameters[layer]);
  const name = useSelect((state) => state.status?.model?.layers[layer]?.name);
  const facts = SCORES.flatMap((kind, index) => {
    const found = scores[index];
    if (typeof found?.score[layer] !== "number") return [];
    const order = ranked(bench, found);
    const rank = order.includes(layer) ? ` (rank ${order.indexOf(layer) + 1} of ${order.length}, lowest first)` : "";
    return [`${SCORE_NAMES[kind].title} ${number(found.score[layer], 3)}${rank}`];
  });
  return (
    <section aria-label="Selected layer">
      <header>
        <h2>
          Layer {layer}
          {name && <span className="faint"> · {name}</span>}
        </h2>
        <LayerActions bench={bench} layer={layer} />
        {!bench.held && (
          <Do line="prune select off" hint="Esc" label="Deselect" className="small">
            ✕
          </Do>
        )}
      </header>
      <div>
        {facts.map((fact) => (
          <p key={fact}>{fact}</p>
        ))}
        {parameters !== undefined && <p className="faint">{count(parameters)} parameters</p>}
      </div>
    </section>
  );
}

function Search({ bench }: { bench: Bench }): ReactNode {
  const [wanted, setWanted] = useState("2");
  const search = useSelect((state) => state.prune.search);
  const finding = useSelect((state) => state.findings[search?.key ?? ""]);
  const most = mostRemovable(bench);
  return (
    <section aria-label="Search">
      <form className="row" onSubmit={(event) => (event.preventDefault(), perform(`prune suggest ${wanted}`))}>
        <h2 className="grow">Search for the least harmful</h2>
        <input
          type="number"
          aria-label="Layers to suggest"
          required
          min={1}
          max={Math.max(1, most)}
          value={wanted}
          onChange={({ target }) => setWanted(target.value)}
        />
        <button type="submit" disabled={finding?.state === "running" || most < 1}>
          Suggest
        </button>
      </form>
      {search && <Pending finding={finding} doing="Searching" stops="search" />}
    </section>
  );
}

export function PrunePanel(): ReactNode {
  const bench = useSelect(benchOf);
  if (!bench) {
    return (
      <section>
        <h2>Prune</h2>
        <p className="faint">Lift layers out of a language model, measure what breaks, and export what is left.</p>
      </section>
    );
  }
  return (
    <>
      {bench.selected === null ? (
        <section>
          <h2>Which layers can go?</h2>
          <p className="faint">
            Drag one to the tray, or select it with <kbd>↑</kbd> <kbd>↓</kbd> and press <kbd>Enter</kbd> twice. Drag the
            background to turn the stack. The loaded model is never changed.
            {bench.subject.paired &&
              ` The decoder starts at layer ${bench.subject.paired[0]}. Each of its blocks is two layers, which go together.`}
          </p>
        </section>
      ) : (
        <Selected bench={bench} layer={bench.selected} />
      )}
      <Search bench={bench} />
      <Distilling bench={bench} />
      <Evaluation bench={bench} />
      <Pairs bench={bench} />
      <Sample corpus={bench.corpus} />
      <Provenance log={bench.log} />
    </>
  );
}
