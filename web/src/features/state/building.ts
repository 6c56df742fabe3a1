/** Building an index in the background. The server saves what it has when stopped, and the same request resumes. */

import { type Listener, newId } from "../../api/jobs";
import type { IndexEntry, JobStatus, TaskStep } from "../../api/messages.generated";
import { refresh } from "../../api/queries";
import { hasCode, isPassing, messageOf, offering, Refusal } from "../../api/source";
import { heldAs, requireModel, server } from "../../shell/state/sources";
import { getState, setState, type State } from "../../shell/state/store";
import { withFeatures } from "./select";
import type { Building } from "./types";

export type Recipe = Pick<Building, "site" | "dictionary" | "corpus">;

export const subjectOf = ({ site, dictionary }: Recipe): string => site ?? dictionary ?? "";

function logged(state: State, building: Building): TaskStep[] {
  const [{ built }, model, job] = [state.features, heldAs(state, building.fingerprint)?.model, requestFor(building)];
  if (!model) return built;
  const replaced = ({ job: old }: TaskStep) =>
    old.type === "index" && old.model === job.model && old.site === job.site && old.dictionary === job.dictionary;
  return [
    ...built.filter((step) => !replaced(step)),
    { model: model.id, revision: model.revision, dtype: model.dtype, job },
  ];
}

function finish(building: Building, built: IndexEntry | null, failure: unknown = null): void {
  const canRebuild = failure instanceof Refusal && failure.remedy?.action === "rebuild_index";
  setState((state) => ({
    ...withFeatures(state, {
      building: null,
      ...(built && { built: logged(state, building) }),
      ...(built &&
        built.id !== state.features.index &&
        building.fingerprint === state.status?.model?.fingerprint && { index: built.id, unit: null }),
    }),
    indexing: null,
    indexFailure: failure === null ? null : { of: subjectOf(building), problem: messageOf(failure), canRebuild },
  }));
  refresh("GET /indexes");
}

async function follow(building: Building, job: (listener: Listener) => Promise<JobStatus>): Promise<IndexEntry | null> {
  const ending = job((indexing) => setState({ indexing }));
  setState((state) => ({ ...withFeatures(state, { building }), indexing: null, indexFailure: null }));
  try {
    const built = (await ending).result as IndexEntry | null;
    finish(building, built);
    return built;
  } catch (error) {
    // After a restart it is resumed, once its model is there.
    if (isPassing(error) || hasCode(error, "Interrupted")) setState({ indexing: null });
    else finish(building, null, error);
    throw error;
  }
}

const requestFor = ({ id, fingerprint, site, dictionary, corpus }: Building, rebuild = false) =>
  ({ type: "index", id, model: fingerprint, site, dictionary, corpus, rebuild }) as const;

/** Resolves to the index, or to null if it was stopped. It refuses at once if another is being built. */
export function build(recipe: Recipe, rebuild: boolean): Promise<IndexEntry | null> {
  const building = { ...recipe, id: newId(), fingerprint: requireModel().fingerprint };
  if (getState().features.building)
    throw offering("An index is being built already. Wait for it, or stop it.", "Stop it", "index cancel");
  return follow(building, (listener) => server().jobs.start(requestFor(building, rebuild), listener));
}

export function resumeBuilding(state: State): void {
  const { building } = state.features;
  if (!building || server().jobs.isFollowing(building.id)) return;
  if (!heldAs(state, building.fingerprint)) return finish(building, null);
  // A failure is in `indexFailure`, where the page shows it.
  follow(building, (listener) => server().jobs.rejoin(requestFor(building), listener)).catch(() => undefined);
}

/** Returns whether one was being built. */
export function stopBuilding(): boolean {
  const { building } = getState().features;
  if (building) void server().jobs.cancel(building.id);
  return building !== null;
}
