/** Keeps `state.details` in step with what the view needs. Each slot has one request in flight, so scrubbing skips ahead. */

import { type DataSource, hasCode, isPassing, messageOf } from "../../api/source";
import { isOutdated, type Needs, needs } from "./needs";
import { source } from "../../shell/state/sources";
import { getState, setState, store } from "../../shell/state/store";
import type { Details } from "./types";

type Slot = keyof Details;

/** The scene's own slots keep their last values, to fade out with. */
const FADING: Slot[] = ["attention", "mlp", "neurons", "sources"];

const held = new Map<Slot, string>();
const fetching = new Map<Slot, Promise<void>>();

/** The same request means new values once a generation has grown. */
function keyOf(slot: Slot): string | null {
  const state = getState();
  const need = needs(state)[slot];
  return need ? JSON.stringify([need, state.loaded?.info.n_positions]) : null;
}

function put(slot: Slot, value: Details[Slot], problem?: string): void {
  setState(({ details, detailProblems }) => ({
    details: { ...details, [slot]: value },
    detailProblems: { ...detailProblems, [slot]: problem },
  }));
}

async function read(from: DataSource, slot: Slot, wanted: Needs): Promise<Details[Slot]> {
  if (slot !== "inspection") {
    const query = wanted[slot];
    return query && { ...(await from.view({ ...query, slot })), query };
  }
  const asked = wanted.inspection;
  return asked && { ...(await from.inspect(asked.recording, asked.unit, asked.position)), recording: asked.recording };
}

async function fetchSlot(slot: Slot, wanted: Needs, key: string): Promise<void> {
  try {
    const from = source();
    const value = await read(from, slot, wanted);
    if (from !== source()) return;
    held.set(slot, key);
    put(slot, value);
  } catch (error) {
    held.set(slot, key);
    if (!isPassing(error) && !hasCode(error, "Superseded")) put(slot, undefined, messageOf(error));
  }
}

function sync(): void {
  const state = getState();
  const outdated = (Object.keys(state.details) as Slot[]).find((slot) => isOutdated(state, slot));
  if (outdated) {
    held.delete(outdated);
    return put(outdated, undefined); // which calls this again
  }
  if (state.connection !== "open" && state.connection !== "replay") return held.clear();
  const wanted = needs(state);
  for (const slot of new Set([...Object.keys(wanted), ...Object.keys(state.details)] as Slot[])) {
    const key = keyOf(slot);
    if (fetching.has(slot) || key === (held.get(slot) ?? null)) continue;
    if (key === null) {
      held.delete(slot);
      if (!FADING.includes(slot) || state.detailProblems[slot]) put(slot, undefined);
      continue;
    }
    const done = Promise.resolve().then(() => fetchSlot(slot, wanted, key));
    fetching.set(
      slot,
      done.then(() => (fetching.delete(slot), sync())),
    );
  }
}

export function keepDetailsFresh(): void {
  store.subscribe((state, before) => {
    const modelChanged = state.status?.model?.fingerprint !== before.status?.model?.fingerprint;
    if (modelChanged) held.delete("inspection"); // connections come and go with the weights
    if (!state.loaded) held.clear(); // another source may use the same ids
    // A recording that has just been made again may answer what failed before.
    for (const slot of state.loaded === before.loaded ? [] : held.keys())
      if (state.detailProblems[slot]) held.delete(slot);
    sync();
  });
}

/** Resolves when everything that the view needs has arrived, or has failed. */
export async function detailsSettled(): Promise<void> {
  for (let round = 0; round < 4 && fetching.size; round++) await Promise.all(fetching.values());
}
