/** Making and showing recordings. The tab's steps can make any of them again, should the server have lost it. */

import type { Job, LiveSource } from "../../api/live";
import type { ModelInfo, RecordingEntry, RecordingInfo } from "../../api/messages.generated";
import { type Batch, hasCode, Refusal } from "../../api/source";
import { planOfRecording } from "../../prune/state/select";
import { cutShort, receive } from "./reducers";
import { serverEdits } from "./select";
import { server, serverWithModel, source } from "../../shell/state/sources";
import { getState, type PageEdit, type Run, setState, type State, until } from "../../shell/state/store";

const RECONNECT_MS = 20_000;

export const newId = (): string =>
  [...crypto.getRandomValues(new Uint8Array(6))].map((byte) => byte.toString(16).padStart(2, "0")).join("");

/** How one kind of job is started and listened to. */
export interface Undertaking {
  /** `begin` is to be called with each answer: at the first, the server has taken the job. */
  start(live: LiveSource, begin: (model: ModelInfo) => void): Promise<void>;
  follow(live: LiveSource): Promise<void>;
}

/** Resolves when the connection is back, or after a while without it. */
export const reconnection = (): Promise<unknown> =>
  Promise.race([until((state) => state.connection === "open"), new Promise((done) => setTimeout(done, RECONNECT_MS))]);

export function requireIdle(): void {
  if (getState().busy) throw new Refusal("The model is still working. Wait for it, or stop it with `cancel`.");
}

/** Make a recording and log the step. If the connection drops, the job goes on, and this picks it up again. */
export async function undertake(job: Job & { id: string }, label: string, work: Undertaking): Promise<void> {
  const live = serverWithModel();
  requireIdle();
  const maxTokens = "max_tokens" in job ? (job.max_tokens ?? 0) : 0;
  let begun = false;
  const begin = ({ id: model, revision, dtype }: ModelInfo) => {
    if (!begun) setState(({ steps }) => ({ steps: [...steps, { model, revision, dtype, job }] }));
    begun = true;
  };
  setState({ busy: { recording: job.id, label, maxTokens }, playing: false });
  try {
    for (const id of madeFrom(job)) await restore(id);
    await work.start(live, begin).catch(async (error: unknown) => {
      if (!hasCode(error, "Disconnected") || !begun) throw error;
      await reconnection();
      await restore(job.id);
      await work.follow(server());
    });
  } finally {
    setState({ busy: null });
  }
}

const madeFrom = (job: Job): string[] => [
  ...(job.type === "control" ? [job.original] : []),
  ...("recording" in job && job.recording ? [job.recording] : []),
];

/** A job that is answered by level 1 batches. */
export async function perform(
  job: Job & { id: string },
  label: string,
  onBatch?: (batch: Batch) => void,
): Promise<RecordingInfo> {
  const seen: { info?: RecordingInfo } = {};
  const take = (batch: Batch) => {
    seen.info = batch.header.info ?? seen.info;
    onBatch?.(batch);
  };
  await undertake(job, label, {
    start: (live, begin) =>
      live.start(job, (batch) => {
        if (batch.header.info) begin(batch.header.info.model);
        take(batch);
      }),
    follow: (live) => live.follow(job.id, take),
  });
  if (!seen.info) throw new Refusal("The server sent no recording.");
  return seen.info;
}

/** See that the server has a recording, repeating the steps that made it if the server has restarted since. */
export async function restore(id: string): Promise<void> {
  if (getState().connection === "replay") return;
  const stored = new Set((await server().json<RecordingEntry[]>("GET", "recordings")).map((entry) => entry.id));
  const again = async (wanted: string): Promise<void> => {
    if (stored.has(wanted)) return;
    const { steps, status } = getState();
    const step = steps.find(({ job }) => job.id === wanted);
    if (!step) return;
    if (step.model !== status?.model?.id || step.dtype !== status.model.dtype) {
      throw new Refusal(`The server no longer has that recording. To make it again, first \`load ${step.model}\`.`);
    }
    for (const earlier of madeFrom(step.job)) await again(earlier);
    await server().start(step.job);
    stored.add(wanted);
  };
  await again(id);
}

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
function planEditsOf({ steps }: State, { id, edits }: RecordingInfo): number {
  const skips = planOfRecording(steps, id)?.drop?.length ?? 0;
  return skips && skips + edits.filter((text) => text.startsWith("Edit.mix(")).length;
}

/** The state with one more run, which becomes the current one. */
export function addRun(
  state: State,
  info: RecordingInfo,
  edits: PageEdit[],
  branch: Pick<Run, "parent" | "at"> | null = null,
): Partial<State> {
  const number = Math.max(0, ...state.runs.map((run) => run.number)) + 1;
  const run: Run = {
    number,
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
    const edits = info.edits.slice(planEditsOf(state, info)).map((text) => ({ text, spec: null, own: true }));
    const { id: model, revision, dtype } = info.model;
    const plain =
      info.tokens.length === info.n_positions && !info.edits.length && !info.image && info.model.task !== "classify";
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
