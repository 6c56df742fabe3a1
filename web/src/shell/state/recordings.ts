/** Making recordings. The tab's steps can make any of them again, should the server have lost it. */

import type { Job, LiveSource } from "../../api/live";
import type { ModelInfo, RecordingInfo } from "../../api/messages.generated";
import { type Batch, offering, Refusal } from "../../api/source";
import { parts } from "../workspaces";
import { notLoaded, server, serverWithModel } from "./sources";
import { getState, setState, type State } from "./store";

export { newId } from "../../api/jobs";

/** How one kind of job is started and listened to. */
export interface Undertaking {
  /** `begin` is to be called with each answer: at the first, the server has taken the job. */
  start(live: LiveSource, begin: (model: ModelInfo) => void): Promise<void>;
  follow(live: LiveSource): Promise<void>;
}

export function requireIdle(): void {
  if (getState().busy) throw offering("The model is still working. Wait for it, or stop it.", "Stop it", "cancel");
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
    const again = () => restore(job.id).then(() => work.follow(live));
    await live.jobs.acrossConnections(
      () => work.start(live, begin),
      again,
      () => begun,
    );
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

/** Whether the server has a recording, or its recipe. */
export const isStored = async (recording: string): Promise<boolean> =>
  (await server().json("GET /recordings", { id: recording })).length > 0;

/**
 * See that the server has a recording. Its store keeps them across restarts, so a step is repeated only if the server
 * was killed in the middle of it, or has lost its store. A finished reply never is: it could come out with another text.
 */
export async function restore(id: string): Promise<void> {
  if (getState().connection === "replay" || (await isStored(id))) return;
  const { steps, status, busy } = getState();
  const step = steps.find(({ job }) => job.id === id);
  if (!step) return;
  if (busy?.recording !== id && !["run", "generate", "rerun", "branch"].includes(step.job.type ?? "run"))
    throw new Refusal("The server no longer has the recording behind that reply. Ask again for a new one.");
  const held = status?.held.findLast(({ model }) => model.id === step.model && model.dtype === step.dtype);
  if (!held) throw notLoaded("The server no longer has that recording. It", step.model);
  for (const earlier of madeFrom(step.job)) await restore(earlier);
  await server().start({ ...step.job, model: held.handle });
}

/** Every recording that the tab's work needs. */
export const recordingIds = (state: State): string[] => [
  ...new Set(parts.flatMap((part) => part.refers?.(state).recordings ?? [])),
];
