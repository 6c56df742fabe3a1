/** Writing the pruned model, and picking the export up again after a reload or a lost connection. */

import type { FollowPrune, Prune } from "../../api/messages.generated";
import { hasCode, isPassing, messageOf, Refusal } from "../../api/source";
import { newId } from "../../shell/state/recordings";
import { requireModel, server } from "../../shell/state/sources";
import { getState, setState, type State } from "../../shell/state/store";
import { actOn, requireBench, withPrune } from "./acting";
import { actsOf } from "./documents";
import { isExporting, planQuestion, planSpec } from "./select";
import type { Export, Input } from "./types";

type Outcome = NonNullable<Export["outcome"]>;

const listening = new Set<string>();

const isLatest = ({ id }: Export): boolean => getState().prune.lastExport?.id === id;

async function outcomeOf(job: Export, message: Prune | FollowPrune): Promise<Outcome> {
  try {
    const { result } = await server().prune(message, ({ done, total, detail }) => {
      if (isLatest(job)) setState({ exportProgress: { state: "running", done, total, detail } });
    });
    return result?.exported ? { state: "written", exported: result.exported } : { state: "stopped" };
  } catch (error) {
    if (isPassing(error)) throw error;
    const unknown = message.type === "follow_prune" && hasCode(error, "NotFoundError");
    const problem = unknown
      ? `The server no longer knows of this export, as after a restart. If the folder ${job.folder} is there, it is complete.`
      : messageOf(error);
    return { state: "failed", problem };
  }
}

/** It rejects only if the connection goes. */
async function listen(job: Export, message: Prune | FollowPrune): Promise<Outcome> {
  listening.add(job.id);
  const outcome = await outcomeOf(job, message).finally(() => listening.delete(job.id));
  if (!isLatest(job)) return outcome;
  setState((state) => ({ ...withPrune(state, { lastExport: { ...job, outcome } }), exportProgress: null }));
  const bench = getState().prune.benches[job.fingerprint];
  if (bench && outcome.state === "written")
    actOn(bench, { type: "exported", folder: outcome.exported.folder }, job.input);
  return outcome;
}

/** Writes the plan as it is now, whatever happens to it meanwhile. */
export function exportModel(folder: string, input: Input): Promise<Outcome> {
  const [{ fingerprint }, bench] = [requireModel(), requireBench()];
  if (isExporting(getState())) throw new Refusal("An export is under way. Wait for it, or stop it with `cancel`.");
  const job = { id: newId(), fingerprint, plan: planSpec(bench.plan, bench.corpus), folder, input, outcome: null };
  const ending = listen(job, {
    type: "prune",
    id: job.id,
    ...planQuestion(bench, "export"),
    folder,
    acts: actsOf(bench),
  });
  setState((state) => ({ ...withPrune(state, { lastExport: job }), exportProgress: null }));
  return ending;
}

export function syncExport({ prune: { lastExport: job }, connection }: State): void {
  if (job && !job.outcome && connection === "open" && !listening.has(job.id))
    listen(job, { type: "follow_prune", id: job.id }).catch(() => undefined);
}

/** The server has the last word: one that is nearly done is written all the same. */
export function stopExport(): boolean {
  const job = getState().prune.lastExport;
  if (!job || job.outcome) return false;
  server()
    .cancel(job.id)
    .catch(() => undefined);
  return true;
}
