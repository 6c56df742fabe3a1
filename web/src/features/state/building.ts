/** Building an index in the background. The server saves what it has when stopped, and the same request resumes. */

import type { IndexEntry } from "../../api/messages.generated";
import { isPassing, messageOf, Refusal } from "../../api/source";
import { newId } from "../../shell/state/recordings";
import { requireModel, server } from "../../shell/state/sources";
import { getState, setState, type State } from "../../shell/state/store";
import { withFeatures } from "./select";
import type { Building } from "./types";

export type Recipe = Pick<Building, "site" | "dictionary" | "corpus">;

let following = false;

export const subjectOf = ({ site, dictionary }: Recipe): string => site ?? dictionary ?? "";

function finish(building: Building, built: IndexEntry | null, problem: string | null): void {
  setState((state) => ({
    ...withFeatures(state, {
      building: null,
      ...(built && built.id !== state.features.index && { index: built.id, unit: null }),
    }),
    indexing: null,
    indexEdition: state.indexEdition + 1,
    indexFailure: problem === null ? null : { of: subjectOf(building), problem },
  }));
}

/** `earlier` is the job of this tab before a reload. It can't be listened to again, so it is stopped first. */
async function follow(building: Building, rebuild: boolean, earlier?: string): Promise<IndexEntry | null> {
  const [live, { id, site, dictionary, corpus }] = [server(), building];
  following = true;
  setState((state) => ({ ...withFeatures(state, { building }), indexing: null, indexFailure: null }));
  try {
    if (earlier) await live.cancel(earlier);
    const { result } = await live.index({ type: "index", id, site, dictionary, corpus, rebuild }, (indexing) =>
      setState({ indexing }),
    );
    finish(building, result, null);
    return result;
  } catch (error) {
    if (!isPassing(error)) finish(building, null, messageOf(error));
    throw error;
  } finally {
    following = false;
  }
}

/** Resolves to the index, or to null if it was stopped. It refuses at once if another is being built. */
export function build(recipe: Recipe, rebuild: boolean): Promise<IndexEntry | null> {
  const { fingerprint } = requireModel();
  if (getState().features.building || following)
    throw new Refusal("An index is being built already. Wait for it, or stop it with `index cancel`.");
  return follow({ ...recipe, id: newId(), fingerprint }, rebuild);
}

export function resumeBuilding({ features: { building }, status }: State): void {
  if (!building || following) return;
  if (building.fingerprint !== status?.model?.fingerprint) return finish(building, null, null);
  // A failure is in `indexFailure`, where the page shows it.
  follow({ ...building, id: newId() }, false, building.id).catch(() => undefined);
}

/** Returns whether one was being built. */
export function stopBuilding(): boolean {
  const { building } = getState().features;
  if (building)
    server()
      .cancel(building.id)
      .catch(() => undefined);
  return building !== null;
}
