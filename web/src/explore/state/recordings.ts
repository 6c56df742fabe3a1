/** Showing recordings as runs. */

import type { RecordingInfo } from "../../api/messages.generated";
import type { Batch } from "../../api/source";
import { planOfRecording } from "../../prune/state/select";
import { report } from "../../shell/state/opening";
import { isStored, recordingIds, restore } from "../../shell/state/recordings";
import { source } from "../../shell/state/sources";
import { getState, setState, type State } from "../../shell/state/store";
import type { StatusChange } from "../../shell/workspaces";
import { cutShort, receive } from "./reducers";
import { currentRun, serverEdits } from "./select";
import type { PageEdit, Run } from "./types";
import { namesOf } from "../../shell/state/images";

/** A changed reply's limit counts the whole reply, not its frames, so Chat cuts those itself. */
function noteCancelled({ id, n_frames }: RecordingInfo): void {
  const { steps } = getState();
  const type = steps.find(({ job }) => job.id === id)?.job.type;
  if (type === "run" || type === "branch") setState({ steps: cutShort(steps, id, n_frames) });
}

/** A handler for a recording's batches that shows them, with `arrive` applied along with the first. */
export function showing(position: "end" | "keep", arrive: (state: State, info: RecordingInfo) => Partial<State>) {
  let shown: string | null = null;
  return (batch: Batch): void => {
    const { info } = batch.header;
    if (info?.stop_reason === "cancelled") noteCancelled(info);
    if (!info || (shown && getState().loaded?.info.id !== shown)) return; // the user has turned to another run
    setState((state) => {
      const changes = shown ? {} : arrive(state, info);
      return { ...changes, ...receive({ ...state, ...changes }, batch, position) };
    });
    shown = info.id;
  };
}

/** A plan is a skip for each layer, and then a mix for each cut that was healed. */
function planEditsOf({ steps }: State, { id, described_edits = [] }: RecordingInfo): number {
  const skips = planOfRecording(steps, id)?.drop?.length ?? 0;
  return skips && skips + described_edits.filter(({ op }) => op === "mix").length;
}

/** A replay that was exported by an earlier release has its edits only as Python. */
export const editsInWords = (info: RecordingInfo): string[] =>
  info.described_edits?.map(({ text }) => text) ?? info.edits;

function imageOf({ steps }: State, { id, image }: RecordingInfo): Run["image"] {
  const job = steps.find((step) => step.job.id === id)?.job;
  const name = job && "image" in job ? namesOf(job.image) : "";
  return image?.thumbnail ? { name, thumbnail: image.thumbnail, wordsFrom: (image.positions.at(-1) ?? -1) + 1 } : null;
}

/** The state with one more run, which becomes the current one. */
export function addRun(
  state: State,
  info: RecordingInfo,
  edits: PageEdit[],
  branch: Pick<Run, "parent" | "at"> | null = null,
): Partial<State> {
  const number = Math.max(0, ...[...state.runs, ...state.removedRuns].map((run) => run.number)) + 1;
  const run: Run = {
    number,
    name: "",
    image: state.runs.find((each) => each.number === branch?.parent)?.image ?? imageOf(state, info),
    origin: info.id,
    shown: info.id,
    baseline: null,
    edits,
    originEdits: serverEdits(edits),
    planEdits: planEditsOf(state, info),
    tokens: info.tokens,
    model: info.model.id,
    parent: branch?.parent ?? null,
    at: branch?.at ?? null,
  };
  return { runs: [...state.runs, run], run: number, compare: null };
}

/** Show a recording that this tab didn't make: the opening run, another client's, or a replay. */
export async function adopt(id: string): Promise<void> {
  const arrive = (state: State, info: RecordingInfo): Partial<State> => {
    const edits = editsInWords(info)
      .slice(planEditsOf(state, info))
      .map((text) => ({ text, spec: null, own: true }));
    const { id: model, revision, dtype } = info.model;
    const plain =
      info.tokens.length === info.n_positions && !info.edits.length && !info.image && info.model.traits.reads_text;
    const steps = plain
      ? [...state.steps, { model, revision, dtype, job: { type: "run" as const, id, prompt: info.token_ids } }]
      : state.steps;
    return { ...addRun(state, info, edits), steps };
  };
  const known = getState().runs.find((run) => run.origin === id);
  await (known ? showRun(known, "end") : firstBatch(id, showing("end", arrive)));
}

export async function showRun(
  run: Run,
  position: "end" | "keep",
  also?: (state: State) => Partial<State>,
): Promise<void> {
  for (const id of [run.shown, run.baseline]) if (id) await restore(id);
  const arrive = (state: State) => ({
    run: run.number,
    compare: state.run === run.number ? state.compare : null,
    playing: false,
    ...also?.(state),
  });
  await firstBatch(run.shown, showing(position, arrive));
}

/** Resolves at the first batch. A generation that is still running goes on being shown. */
function firstBatch(id: string, onBatch: (batch: Batch) => void): Promise<void> {
  return new Promise((resolve, reject) => {
    source()
      .follow(id, (batch) => (onBatch(batch), resolve()))
      .catch(reject);
  });
}

/** Find the tab's recording again after a reload or a reconnection, or show a link's, or a new model's first run. */
export async function followStatus({ status, returning, newOpening, link }: StatusChange): Promise<void> {
  const state = getState();
  const [run, linked] = [currentRun(state), link?.get("recording")];
  if (linked && linked !== run?.shown) {
    if (await isStored(linked)) return adopt(linked);
    setState({ notice: "This server doesn't have the recording that the link names, so it shows another." });
  }
  // A run that the new model itself made stays on show: that is what the user loaded it for.
  const [ours, theirs] = [state.loaded?.info.model, status.model];
  const same = ours?.fingerprint === theirs?.fingerprint && ours?.dtype === theirs?.dtype;
  const latest = async () => void (status.latest && (await adopt(status.latest)));
  // On a switch to a model that this tab has used, its own newest run of it comes back.
  const used =
    [...state.runs, ...state.removedRuns].some(({ origin }) => origin === status.opening) ||
    recordingIds(state).includes(status.latest ?? "");
  const own = used ? state.runs.findLast(({ model }) => model === theirs?.id) : undefined;
  if (run && returning) await showRun(run, "keep").catch((error: unknown) => (report(error), latest()));
  else if (!state.loaded || (!returning && newOpening && !same && theirs)) await (own ? showRun(own, "end") : latest());
}
