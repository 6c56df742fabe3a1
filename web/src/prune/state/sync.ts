/** Keeps the bench and its measurements in step with the model, the corpus and the plan. */

import type { CorpusEntry, Found } from "../../api/messages.generated";
import { type Queries, refetch } from "../../api/queries";
import { shorten } from "../../charts/text";
import { routeQuery } from "../../shell/state/fetching";
import { getState, setState, type State, store } from "../../shell/state/store";
import { act, benchQuery, withPrune } from "./acting";
import { exportQuery } from "./exporting";
import { measurement } from "./measuring";
import { neededMeasurements } from "./needs";
import { MOST_REASON } from "./reducer";
import { benchOf, resultOf } from "./select";

export const CORPORA = routeQuery("GET /corpora", {}, null, ({ value }) => value && setState({ corpora: value }));

export const listCorpora = (): Promise<CorpusEntry[]> => refetch(CORPORA);

/** A measurement starts only while Prune is on show, and goes on for as long as it is needed. */
export function pruneQueries(state: State): Queries {
  const { workspace, status, findings, prune } = state;
  const shown = workspace === "prune" && Boolean(status?.model) && !status?.loading;
  const bench = shown && benchQuery(state);
  const queries: Queries = {
    bench: bench && { ...bench, background: true },
    corpora: shown && { ...CORPORA, background: true },
    export: prune.lastExport?.outcome === null && exportQuery(prune.lastExport),
  };
  for (const [key, question] of neededMeasurements(state))
    if (findings[key] ? findings[key].state === "running" : shown) queries[key] = measurement(state, question);
  return queries;
}

function reasonOf({ rounds, evidence }: Found): string {
  const order = rounds.map(({ layer }) => layer).join(", then ");
  const text = `A greedy search on ${evidence.n_tokens.toLocaleString("en")} other tokens of the corpus chose ${order}.`;
  return shorten(text, MOST_REASON);
}

/** A search ends as a proposal, or when the plan or the corpus that it began from has changed. */
function syncSearch(state: State): void {
  const { search } = state.prune;
  const needed = neededMeasurements(state).has(search?.key ?? "");
  const found = search && resultOf(state.findings[search.key])?.found;
  if (!search || (needed && !found) || !benchOf(state)) return;
  setState((now) => withPrune(now, { search: null }));
  if (needed && found)
    act({ type: "propose", layers: found.rounds.map(({ layer }) => layer), reason: reasonOf(found) }, search.input);
}

export function watchPruning(): void {
  store.subscribe((state, before) => {
    if (state.benchProblem && state.status?.model?.fingerprint !== before.status?.model?.fingerprint)
      setState({ benchProblem: null });
    // Later, so that the steps of one command count as one change.
    if (state.prune.search) queueMicrotask(() => syncSearch(getState()));
  });
}
