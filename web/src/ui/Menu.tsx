/** Exports, saving, and other sources. */

import type { ReactNode } from "react";

import { quote } from "../picture/text";
import { Action, click } from "./controls";
import { useFields } from "./useFields";

const EXPORTS = [
  ["Replay that opens anywhere (HTML)", "export recording html"],
  ["Recording (.rikugan)", "export recording"],
  ["Activations (safetensors)", "export activations"],
  ["Activations (npz)", "export activations npz"],
  ["Python script of this work", "export python"],
] as const;

function ask(question: string, command: string, suggestion = ""): void {
  const answer = prompt(question, suggestion)?.trim();
  if (answer) click(`${command} ${quote(answer)}`);
}

export const askToConnect = (): void =>
  ask("The address that `rikugan serve` printed:", "connect", "http://localhost:8080/");

export function Menu(): ReactNode {
  const { connection, loaded, investigations, investigation } = useFields(
    "connection",
    "loaded",
    "investigations",
    "investigation",
  );
  const live = connection === "open";
  return (
    <>
      <button type="button" popoverTarget="menu">
        File ▾
      </button>
      <div id="menu" className="menu" popover="auto" onClick={(event) => event.currentTarget.hidePopover()}>
        <h3>Export</h3>
        {live &&
          EXPORTS.map(([title, line]) => (
            <Action key={line} line={line} disabled={!loaded}>
              {title}
            </Action>
          ))}
        <Action line="export screenshot" disabled={!loaded}>
          Screenshot (PNG)
        </Action>
        {live && (
          <>
            <h3>Investigation</h3>
            <button
              type="button"
              disabled={!loaded}
              onClick={() => ask("Save this tab's work as:", "save", investigation ?? "")}
            >
              Save…
            </button>
            {investigations.map((name) => (
              <Action key={name} line={`open ${quote(name)}`}>
                Open {name}
              </Action>
            ))}
          </>
        )}
        <h3>Source</h3>
        <button type="button" onClick={askToConnect}>
          Connect to a server…
        </button>
        <button type="button" onClick={() => document.querySelector<HTMLElement>("#file-picker")?.click()}>
          Open a replay…
        </button>
      </div>
    </>
  );
}
