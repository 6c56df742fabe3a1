/** Running a method, and picking its result up again after a reload or a lost connection. */

import { newId } from "../../api/jobs";
import type { HeldEntry, JobStatus, PairSpec, Probe } from "../../api/messages.generated";
import { hasCode, isPassing, messageOf, offering, Refusal } from "../../api/source";
import { heldAs, notLoaded, requireModel, server } from "../../shell/state/sources";
import { getState, setState, type State } from "../../shell/state/store";
import { hearUpdate, withEntry, withProbe, withSet } from "./reducers";
import { entryNumbered, madeBy, requestOf, runningEntry, shownEntry } from "./select";
import { type Entry, look } from "./types";

const NOT_KEPT = "Its pairs and settings were kept, but not its numbers: the server's store no longer has them.";

/** The results for which a request is open, with a promise of the first answer. */
const open = new Map<string, Promise<void>>();

const hear = (status: JobStatus): void => setState((state) => hearUpdate(state, status));

function noteProblem(id: string, error: unknown): void {
  const problem = hasCode(error, "NotFoundError") ? NOT_KEPT : messageOf(error);
  setState(({ outcomeProblems }) => ({ outcomeProblems: { ...outcomeProblems, [id]: problem } }));
}

export function requireNoneRunning(): void {
  if (runningEntry(getState()))
    throw offering("A method is still running. Wait for it, or stop it.", "Stop it", "cancel");
}

/** Returns whether a method was running. */
export function stopProbe(): boolean {
  const entry = runningEntry(getState());
  if (entry) void server().jobs.cancel(entry.request.id);
  return entry !== undefined;
}

/** The held model that made a result. */
export function requireModelOf(entry: Entry): HeldEntry {
  requireModel();
  const { number, model, revision, dtype, request } = entry;
  const held = heldAs(getState(), request.model ?? model) ?? heldAs(getState(), model);
  if (!held) throw notLoaded(`Result ${number}`, model);
  if (madeBy(entry, held.model)) return held;
  throw new Refusal(
    `Result ${number} was made by ${model} in ${dtype}${revision ? `, at revision ${revision}` : ""}, and the loaded one differs. Run the method anew.`,
  );
}

/** `undo` takes the entry back if the server refuses it. */
async function perform(entry: Entry, undo: (state: State) => Partial<State>): Promise<void> {
  const { id } = entry.request;
  try {
    await server().jobs.start({ ...requestOf(getState().probe, entry), id }, hear);
  } catch (error) {
    if (hasCode(error, "Interrupted")) noteProblem(id, error);
    else if (!isPassing(error)) setState((state) => ({ ...undo(state), refusal: messageOf(error) }));
    throw error;
  } finally {
    open.delete(id);
  }
}

export type Asked = Pick<Entry, "title" | "settings" | "parent"> & { request: Omit<Probe, "pairs">; pairs: PairSpec[] };

export async function runProbe({ pairs, request, ...named }: Asked, on = requireModel()): Promise<void> {
  const { id: model, revision, dtype, fingerprint } = on;
  requireNoneRunning();
  const before = getState().probe;
  const [sets, set] = withSet(before.sets, pairs);
  const number = 1 + Math.max(0, ...before.entries.map((entry) => entry.number));
  const made = { number, model, revision, dtype, set, ending: null, look: look.parse({}) };
  const entry: Entry = { ...named, ...made, request: { ...request, id: newId(), model: fingerprint } };
  open.set(entry.request.id, Promise.resolve());
  setState((state) => ({
    ...withProbe(state, { sets, entries: [...before.entries, entry], shown: number }),
    refusal: null,
  }));
  await perform(entry, (state) =>
    withProbe(state, {
      sets: before.sets,
      entries: state.probe.entries.filter((other) => other.number !== number),
      shown: before.shown,
    }),
  );
}

/** In its old place, for a result that was cancelled or that the server has lost. */
export async function runAgain(old: Entry): Promise<void> {
  const { handle } = requireModelOf(old);
  requireNoneRunning();
  const entry = { ...old, request: { ...old.request, id: newId(), model: handle }, ending: null };
  open.set(entry.request.id, Promise.resolve());
  setState((state) => ({ ...withEntry(state, old.number, entry), refusal: null }));
  await perform(entry, (state) => withEntry(state, old.number, old));
}

function follow(entry: Entry): void {
  const { id } = entry.request;
  const read = async (answered: () => void) => {
    try {
      await server().jobs.follow(id, (status) => (hear(status), answered()));
    } catch (error) {
      if (!isPassing(error)) noteProblem(id, error);
    }
    open.delete(id);
    answered();
  };
  open.set(id, new Promise((answered) => queueMicrotask(() => void read(answered))));
}

/** Ask for the result on show, the answer that it explains, and any that was under way. */
export function syncOutcomes(state: State): void {
  const shown = state.workspace === "probe" ? shownEntry(state) : undefined;
  const unfinished = state.probe.entries.filter((entry) => entry.ending === null);
  for (const entry of [shown, entryNumbered(state.probe, shown?.parent ?? null), ...unfinished]) {
    const id = entry?.request.id ?? "";
    if (entry && !open.has(id) && !state.outcomes[id]?.final && !state.outcomeProblems[id]) follow(entry);
  }
}

export const outcomesSettled = async (): Promise<void> => void (await Promise.all(open.values()));
