/** The list that shows the current model, and switches, loads and unloads. */

import type { ReactNode } from "react";

import type { HeldEntry } from "../api/messages.generated";
import { bytes, quote } from "../charts/text";
import { heldAs, heldName, shortName } from "./state/sources";
import { getState } from "./state/store";
import { click } from "./widgets/controls";
import { useFields } from "./widgets/useFields";

/** Each option's value is a command. This stands in it for a name that is still to be asked for. */
const OTHER = "…";
const LABELS = "labels";
const LABELS_QUESTION =
  "The classes, with commas between them. Each is read as “a photo of …”. With none, the model gives its embedding.";
const QUESTIONS = [
  "A model or an adapter: its Hugging Face id, or a folder on the server. An id may end in a revision, as in pythia-70m@step1000.",
  "The adapter's base model: a Hugging Face id, or a folder on the server.",
];

const argument = (name: string): string => (/[\s"']/.test(name) ? quote(name) : name);

/** Loads the current model again: as a classifier of the labels that are typed, or with none as it was saved. */
export function askForLabels(): void {
  const state = getState();
  const held = heldAs(state, state.status?.model?.fingerprint);
  const labels = held && prompt(LABELS_QUESTION, held.labels?.join(", ") ?? "a cat, a dog, a ball");
  if (held && typeof labels === "string")
    click(`load ${argument(held.model.id)} --like ${held.handle} --zero_shot ${quote(labels)}`);
}

function choose(line: string): void {
  if (line === LABELS) return askForLabels();
  if (!line.startsWith(`load ${OTHER}`)) return click(line);
  let rest = line;
  for (const question of QUESTIONS.slice(0, line.split(OTHER).length - 1)) {
    const name = prompt(question)?.trim();
    if (!name) return;
    rest = rest.replace(OTHER, () => argument(name));
  }
  click(rest);
}

/** Revisions of one model are told apart by their names, and other namesakes by their handles. */
export function titled(held: HeldEntry[], each: HeldEntry): string {
  const named = ({ model, revision_name }: HeldEntry) =>
    shortName(model.id) + (revision_name ? `@${revision_name}` : "");
  const twin = held.some((other) => other !== each && other.model.id === each.model.id && named(other) === named(each));
  return twin ? each.handle : named(each);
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
      <option value={`load ${OTHER}${flag}`}>Another model or adapter…</option>
      <option value={`load ${OTHER} --base ${OTHER}${flag}`}>An adapter, on a base that you name…</option>
    </optgroup>
  );
}

export function ModelPicker(): ReactNode {
  const { status } = useFields("status");
  const [held, current] = [status?.held ?? [], status?.model];
  const entry = held.find(({ handle }) => handle === current?.fingerprint);
  const name = current && shortName(current.id) + (entry?.revision_name ? `@${entry.revision_name}` : "");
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
                {isCurrent ? "✓" : "Switch to"} {titled(held, each)} · {bytes(each.size_bytes)} on {each.device}
              </option>
            );
          })}
          <option value="info">Describe {name}</option>
          {(status?.captions || entry?.labels) && <option value={LABELS}>Classify by your labels…</option>}
          {held.map((each) => (
            <option key={each.handle} value={`unload ${argument(heldName(held, each))}`}>
              Unload {titled(held, each)}
            </option>
          ))}
        </optgroup>
      )}
      <Loads label={name ? `Load in place of ${name}` : "Load"} />
      {current && <Loads label={`Load beside ${name}, and keep both`} flag=" --keep" />}
    </select>
  );
}
