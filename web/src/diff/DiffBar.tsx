/** Diff's part of the header: the two models. */

import type { ReactNode } from "react";

import { bytes, quote } from "../charts/text";
import { titled } from "../shell/ModelPicker";
import { shortName } from "../shell/state/sources";
import { ask } from "../shell/widgets/ask";
import { Action, click } from "../shell/widgets/controls";
import { useFields } from "../shell/widgets/useFields";
import { comparisonOf, heldOf } from "./state/select";

const OTHER = "…";

/** Each option's value is a command. `prompt` stands in it while no model is chosen. */
export function SidePicker({ side, prompt }: { side: "base" | "tuned"; prompt?: string }): ReactNode {
  const state = useFields("status", "models", "diff");
  const [held, comparison] = [state.status?.held ?? [], comparisonOf(state)];
  const own = comparison && heldOf(state, comparison[side]);
  const adapter = side === "base" && comparison && heldOf(state, comparison.tuned);
  const choose = (line: string) =>
    line === OTHER
      ? ask("A model or an adapter: its Hugging Face id, or a folder on the server.", `diff ${side}`)
      : click(line);
  return (
    <select
      aria-label={side === "base" ? "Base model" : "Tuned model"}
      title={comparison?.[side].name}
      value=""
      disabled={!state.status?.model || Boolean(state.status.loading)}
      onChange={({ target }) => choose(target.value)}
    >
      <option value="" hidden>
        {prompt ?? (own ? titled(held, own) : `${shortName(comparison?.[side].name ?? "")}, not loaded`)}
      </option>
      <optgroup label="Loaded">
        {held.map((each) => (
          <option key={each.handle} value={`diff ${side} ${each.handle}`} disabled={each === own}>
            {titled(held, each)}
          </option>
        ))}
        {adapter && adapter.adapter && <option value={`diff adapter ${adapter.handle}`}>The adapter's own base</option>}
      </optgroup>
      <optgroup label="Load beside the others">
        {state.models
          .filter(({ loaded }) => !loaded)
          .map(({ id, size_mb, on_disk }) => (
            <option key={id} value={`diff ${side} ${quote(id)}`}>
              {id} · {bytes(size_mb * 1e6)}
              {on_disk ? ", on disk" : " to download"}
            </option>
          ))}
        <option value={OTHER}>Another model or adapter…</option>
      </optgroup>
    </select>
  );
}

export function DiffBar(): ReactNode {
  if (!comparisonOf(useFields("diff"))) return <span className="grow" />;
  return (
    <div className="row grow diff-bar">
      <span className="faint">Base</span>
      <SidePicker side="base" />
      <Action line="diff swap" label="Swap the two models" className="small">
        ⇄
      </Action>
      <span className="faint">Tuned</span>
      <SidePicker side="tuned" />
    </div>
  );
}
