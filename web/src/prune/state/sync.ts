/** Keeps the bench and its measurements in step with the model, the corpus and the plan. */

import { shorten } from "../../charts/text";
import type { CorpusEntry, Found } from "../../api/messages.generated";
import { hasCode, messageOf } from "../../api/source";
import { server } from "../../shell/state/sources";
import { getState, setState, type State, store } from "../../shell/state/store";
import { act, openBench, withPrune } from "./acting";
import { syncExport } from "./exporting";
import { ask } from "./measuring";
import { MOST_REASON } from "./reducer";
import { benchOf, resultOf } from "./select";
import { wishesOf } from "./needs";

const running = new Map<string, AbortController>();
let opening = false;
let listed = false;

export async function listCorpora(): Promise<CorpusEntry[]> {
  const corpora = await server().json<CorpusEntry[]>("GET", "corpora");
  setState({ corpora });
  return corpora;
}

function syncBench(state: State): void {
  const { status, prunable, benchProblem } = state;
  const refused = prunable?.problem && prunable.fingerprint === status?.model?.fingerprint;
  if (opening || benchProblem || refused || benchOf(state)) return;
  opening = true;
  void openBench()
    .catch((error: unknown) => {
      if (!hasCode(error, "Disconnected") && !getState().prunable?.problem)
        setState({ benchProblem: messageOf(error) });
    })
    .finally(() => (opening = false));
}

function reasonOf({ rounds, evidence }: Found): string {
  const order = rounds.map(({ layer }) => layer).join(", then ");
  const text = `A greedy search on ${evidence.n_tokens.toLocaleString("en")} other tokens of the corpus chose ${order}.`;
  return shorten(text, MOST_REASON);
}

/** A search ends as a proposal, or when the plan or the corpus that it began from has changed. */
function syncSearch(state: State, wished: boolean): void {
  const { search } = state.prune;
  const found = search && resultOf(state.findings[search.key])?.found;
  if (!search || (wished && !found) || !benchOf(state)) return;
  setState((now) => withPrune(now, { search: null }));
  if (wished && found)
    act({ type: "propose", layers: found.rounds.map(({ layer }) => layer), reason: reasonOf(found) }, search.input);
}

function sync(): void {
  const state = getState();
  const wishes = wishesOf(state);
  const shown = state.workspace === "prune" && state.connection === "open" && state.status?.model;
  for (const [key, job] of running) {
    if (wishes.has(key) && state.connection === "open") continue;
    running.delete(key);
    job.abort();
  }
  syncExport(state);
  syncSearch(state, wishes.has(state.prune.search?.key ?? ""));
  if (!shown || state.status?.loading) return void (listed = false);
  syncBench(state);
  if (!listed) listCorpora().catch(() => undefined);
  listed = true;
  for (const [key, question] of wishes) {
    if (running.has(key) || (state.findings[key]?.state ?? "running") !== "running") continue;
    const job = new AbortController();
    running.set(key, job);
    // A failure is in `findings`, where the page shows it.
    void ask(question, job.signal)
      .catch(() => undefined)
      .finally(() => running.get(key) === job && running.delete(key));
  }
}

const WATCHED = ["prune", "prunable", "benchProblem", "findings", "status", "connection", "workspace"] as const;

export function keepPruneFresh(): void {
  let due = false;
  store.subscribe((state, before) => {
    if (state.benchProblem && state.status?.model?.fingerprint !== before.status?.model?.fingerprint)
      setState({ benchProblem: null });
    if (due || WATCHED.every((name) => state[name] === before[name])) return;
    due = true;
    queueMicrotask(() => ((due = false), sync()));
  });
}
