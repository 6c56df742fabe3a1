/** The list that shows the current model, and switches, loads and unloads. */

import type { ReactNode } from "react";

import { bytes, quote } from "../charts/text";
import { heldName, shortName } from "./state/sources";
import { click } from "./widgets/controls";
import { useFields } from "./widgets/useFields";

/** Each option's value is a command. This stands in it for a name that is still to be asked for. */
const OTHER = "…";

const argument = (name: string): string => (/[\s"']/.test(name) ? quote(name) : name);

function choose(line: string): void {
  if (!line.startsWith(`load ${OTHER}`)) return click(line);
  const name = prompt("A Hugging Face model id, or a folder on the server:")?.trim();
  if (name) click(line.replace(OTHER, () => argument(name)));
}

function Loads({ label, flag = "" }: { label: string; flag?: string }): ReactNode {
  const { models } = useFields("models");
  return (
    <optgroup label={label}>
      {models
        .filter(({ loaded }) => !loaded)
        .map(({ id, note, size_mb, on_disk }) => (
          <option key={id} value={`load ${argument(id)}${flag}`}>
            {[id, `${bytes(size_mb * 1e6)}${on_disk ? ", on disk" : " to download"}`, note].filter(Boolean).join(" · ")}
          </option>
        ))}
      <option value={`load ${OTHER}${flag}`}>Another model…</option>
    </optgroup>
  );
}

export function ModelPicker(): ReactNode {
  const { status } = useFields("status");
  const [held, current] = [status?.held ?? [], status?.model];
  const name = current && shortName(current.id);
  const others = held.length > 1 ? ` (1 of ${held.length})` : "";
  return (
    <select
      className="model-picker"
      aria-label="Model"
      value=""
      disabled={!status || Boolean(status.loading)}
      onChange={(event) => choose(event.target.value)}
    >
      <option value="" hidden>
        {status?.loading ? `Loading ${status.loading.subject}…` : name ? name + others : "Choose a model…"}
      </option>
      {current && (
        <optgroup label="Loaded">
          {held.map((each) => {
            const [called, isCurrent] = [heldName(held, each), each.handle === current.fingerprint];
            return (
              <option key={each.handle} value={`load ${argument(called)}`} disabled={isCurrent}>
                {isCurrent ? "✓" : "Switch to"} {shortName(called)} · {bytes(each.size_bytes)} on {each.device}
              </option>
            );
          })}
          <option value="info">Describe {name}</option>
          {held.map((each) => (
            <option key={each.handle} value={`unload ${argument(heldName(held, each))}`}>
              Unload {shortName(heldName(held, each))}
            </option>
          ))}
        </optgroup>
      )}
      <Loads label={name ? `Load in place of ${name}` : "Load"} />
      {current && <Loads label={`Load beside ${name}, and keep both`} flag=" --keep" />}
    </select>
  );
}
