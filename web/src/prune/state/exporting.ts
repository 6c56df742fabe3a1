/** Writing the pruned model, and picking the export up again after a reload or a lost connection. */

import { newId } from "../../api/jobs";
import type { JobStatus, Prune, PruneResult } from "../../api/messages.generated";
import { fetchQuery, type Query } from "../../api/queries";
import { hasCode, isPassing, messageOf, offering } from "../../api/source";
import { requireModel, server } from "../../shell/state/sources";
import { getState, setState } from "../../shell/state/store";
import { actOn, requireBench, withPrune } from "./acting";
import { actsOf } from "./documents";
import { distilledBy, isExporting, planQuestion, planSpec } from "./select";
import type { Export, Input } from "./types";

type Outcome = NonNullable<Export["outcome"]>;

const isLatest = ({ id }: Export): boolean => getState().prune.lastExport?.id === id;

/** Without a request, it follows one that was started before. It rejects only if the connection goes. */
async function listen(job: Export, request?: Prune): Promise<Outcome> {
  const hear = ({ done, total, detail }: JobStatus) => {
    if (isLatest(job)) setState({ exportProgress: { state: "running", done, total, detail } });
  };
  const { jobs } = server();
  const outcome = await (request ? jobs.start({ ...request, id: job.id }, hear) : jobs.follow(job.id, hear)).then(
    ({ result }): Outcome => {
      const exported = (result as PruneResult | null)?.exported;
      return exported ? { state: "written", exported } : { state: "stopped" };
    },
    (error: unknown): Outcome => {
      if (isPassing(error)) throw error;
      const unknown = `The server no longer knows of this export. If the folder ${job.folder} is there, it is complete.`;
      return { state: "failed", problem: !request && hasCode(error, "NotFoundError") ? unknown : messageOf(error) };
    },
  );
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
  if (isExporting(getState()))
    throw offering("An export is under way. Wait for it, or stop it.", "Stop it", "prune stop export");
  const [plan, distilled] = [planSpec(bench.plan, bench.corpus), distilledBy(bench) !== null];
  const job = { id: newId(), fingerprint, plan, distilled, folder, input, outcome: null };
  const request = { type: "prune" as const, ...planQuestion(bench, "export"), folder, acts: actsOf(bench) };
  const ending = fetchQuery(exportQuery(job, request));
  setState((state) => ({ ...withPrune(state, { lastExport: job }), exportProgress: null }));
  return ending;
}

/** Whoever starts an export and whoever follows it share this query. */
export const exportQuery = (job: Export, request?: Prune): Query<Outcome> => ({
  key: ["export", job.id],
  fetch: () => listen(job, request),
  background: true,
});

/** The server has the last word: one that is nearly done is written all the same. */
export function stopExport(): boolean {
  const job = getState().prune.lastExport;
  if (!job || job.outcome) return false;
  void server().jobs.cancel(job.id);
  return true;
}
