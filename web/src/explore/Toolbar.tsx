/** Controls for where the camera is and what it shows. */

import type { ReactNode } from "react";

import { range } from "../charts/statistics";
import { shownWhy } from "../why/state/select";
import { COLOURING_FIELDS } from "./state/colouring";
import { comparedRuns, hasManyHeads, inHead } from "./state/select";
import { layerLabel } from "./state/stacks";
import type { Loaded } from "../shell/state/store";
import type { View } from "./state/types";
import { Action, click } from "../shell/widgets/controls";
import { useFields } from "../shell/widgets/useFields";

/** The command that shows the same kind of view of another layer. */
export function atLayer({ level, block, head, cut }: View, layer: number, loaded: Loaded): string {
  const { no_attention, no_neurons, n_heads = 1 } = loaded.info.model.layers[layer] ?? {};
  if (level === 1 && cut !== null) return `cut coronal ${layer}`;
  if (level === 3 && block === "attn" && !no_attention && head < n_heads) return `goto head ${layer}.${head}`;
  if (level === 3 && block === "mlp" && !no_neurons) return `zoom micro ${layer}`;
  return `goto layer ${layer}${level === 2 && block ? ` ${block}` : ""}`;
}

function Picker({
  label,
  value,
  count,
  command,
  named = String,
}: {
  label: string;
  value: number | null;
  count: number;
  command: (value: number) => string;
  named?: (value: number) => string;
}): ReactNode {
  return (
    <select aria-label={label} value={value ?? ""} onChange={(event) => click(command(Number(event.target.value)))}>
      {value === null && <option value="">{label}…</option>}
      {range(0, count).map((index) => (
        <option key={index} value={index}>{`${label} ${named(index)}`}</option>
      ))}
    </select>
  );
}

/** What colours the scene, while a why is on show. */
function Colouring(): ReactNode {
  const state = useFields(...COLOURING_FIELDS);
  const { view, display, compare } = state;
  if (!shownWhy(state) || compare !== null || view.cut !== null) return null;
  const whole = view.level === 1;
  const shown = display.colour === "circuit" && !whole ? "contribution" : display.colour;
  return (
    <select
      aria-label="Colour"
      title="colour"
      value={shown}
      onChange={(event) => click(`colour ${event.target.value}`)}
    >
      {whole && <option value="circuit">Circuit</option>}
      <option value="contribution">Contribution</option>
      <option value="size">Size</option>
    </select>
  );
}

export function Toolbar({ loaded }: { loaded: Loaded }): ReactNode {
  const state = useFields("view", "display", "compare", "run", "runs", "connection", "detailProblems", "selection");
  const { view, display, compare, connection, selection } = state;
  const sides = compare === "unedited" ? "Edited − unedited" : comparedRuns(state).join(" − ").replace("run", "Run");
  const { level, layer, block, head, cut } = view;
  const found = loaded.info.model.layers[layer];
  const showsHeads = level > 1 && block !== "mlp" && !found?.no_attention;
  return (
    <>
      <div className="segments" role="group" aria-label="Zoom level">
        <Action line="zoom macro" pressed={level === 1} hint="1">
          Model
        </Action>
        <Action line="zoom meso" pressed={level === 2} hint="2">
          Layer
        </Action>
        <Action
          line="zoom micro"
          pressed={level === 3}
          hint="3"
          disabled={level === 2 && Boolean(found?.no_attention && found.no_neurons)}
        >
          Detail
        </Action>
      </div>
      <Picker
        label="Layer"
        value={level > 1 || cut !== null ? layer : null}
        count={loaded.info.model.n_layers}
        command={(next) => atLayer(view, next, loaded)}
        named={(each) => layerLabel(loaded.info.model, each)}
      />
      <Colouring />
      {level === 1 && (
        <Action line={cut === null ? `cut coronal ${layer}` : "cut off"} pressed={cut !== null}>
          Cut
        </Action>
      )}
      {level === 2 && !found?.lacks && (
        <div className="segments" role="group" aria-label="Block">
          <Action line={`goto layer ${layer}`} pressed={block === null}>
            Both
          </Action>
          <Action line={`goto layer ${layer} attn`} pressed={block === "attn"}>
            Heads
          </Action>
          <Action line={`goto layer ${layer} mlp`} pressed={block === "mlp"}>
            MLP
          </Action>
        </div>
      )}
      {level === 3 && !found?.no_neurons && (
        <Action line={`zoom micro ${layer}`} pressed={block === "mlp"}>
          {found?.n_experts ? "Experts" : "Neurons"}
        </Action>
      )}
      {level === 3 && !found?.no_attention && (
        <Picker
          label="Head"
          value={block === "mlp" ? null : head}
          count={found?.n_heads ?? 0}
          command={(next) => `goto head ${layer}.${next}`}
        />
      )}
      {level === 2 && showsHeads && hasManyHeads(found?.n_heads ?? 0) && (
        <Picker
          label="Head"
          value={selection && inHead(selection) && selection.layer === layer ? selection.index : null}
          count={found?.n_heads ?? 0}
          command={(next) => `inspect head ${layer}.${next}`}
        />
      )}
      {level === 2 && showsHeads && (
        <>
          {!found?.role && (
            <Action line={`sink ${display.dimSink ? "show" : "dim"}`} pressed={display.dimSink}>
              Dim sink
            </Action>
          )}
          <Action line={`attention ${display.zScoredAttention ? "raw" : "zscore"}`} pressed={display.zScoredAttention}>
            z-score
          </Action>
        </>
      )}
      {connection !== "replay" && <Action line="features on">Features</Action>}
      {compare !== null && (
        <Action line="compare off" pressed={!state.detailProblems.difference}>
          {state.detailProblems.difference ? "Can't compare" : sides} ✕
        </Action>
      )}
    </>
  );
}
