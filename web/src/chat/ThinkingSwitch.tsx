/** How much the model reasons before it answers. Absent if its chat template offers no choice. */

import type { ReactNode } from "react";

import { thinkingOf } from "./state/reasoning";
import { Action, click } from "../shell/widgets/controls";
import { useFields } from "../shell/widgets/useFields";

export function ThinkingSwitch(): ReactNode {
  const state = useFields("chat", "status");
  const [choices, chosen] = [state.status?.thinking ?? [], thinkingOf(state)?.name];
  if (!chosen) return null;
  if (chosen === "on" || chosen === "off")
    return (
      <Action line={`thinking ${chosen === "on" ? "off" : "on"}`} pressed={chosen === "on"} label="Thinking">
        Thinking {chosen}
      </Action>
    );
  return (
    <select aria-label="Thinking" value={chosen} onChange={({ target }) => click(`thinking ${target.value}`)}>
      {choices.map(({ name }) => (
        <option key={name} value={name}>
          Thinking {name}
        </option>
      ))}
    </select>
  );
}
