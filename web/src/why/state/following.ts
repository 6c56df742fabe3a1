/** Why follows the rest of the page: it opens on the server's why or a replay's, and asks about each new prompt. */

import { type Queries, query } from "../../api/queries";
import { routeQuery } from "../../shell/state/fetching";
import { source } from "../../shell/state/sources";
import { getState, setState, type State, store } from "../../shell/state/store";
import type { StatusChange } from "../../shell/workspaces";
import { titleOf } from "../names";
import { askOf, keepAnswered, pose, withQuestion } from "./asking";
import { editsOf, runOf, shownWhy, withWhy } from "./select";
import { embeds } from "../../shell/state/traits";

/** A run that has just been made, and hasn't been asked about. */
let fresh: number | null = null;

/** A generation has no one answer, so there the user picks a token. */
function askAboutFresh(state: State): void {
  const [run, info] = [runOf(state), state.loaded?.info];
  if (!run || run.number !== fresh || state.busy || info?.id !== run.shown) return;
  fresh = null;
  const wanted = state.why.on && state.connection === "open" && state.workspace === "explore";
  const own = info.model.fingerprint === state.status?.model?.fingerprint && info.id !== state.status.opening;
  if (!wanted || !own || info.tokens.length > info.n_positions) return;
  if (state.why.asked.some(({ origin }) => origin === run.origin)) return;
  // An embedding has no answer to explain until it is compared with something.
  if (embeds(info.model)) return;
  void pose({ ask: { recording: run.shown, position: info.answer_position }, origin: run.origin, edits: editsOf(run) });
}

export function followThePage(): void {
  store.subscribe((state, before) => {
    if (state.runs.length === before.runs.length + 1 && state.run !== before.run) fresh = state.run;
    if (state.selection && state.selection !== before.selection && state.loaded && state.why.panel === "why")
      setState((now) => withWhy(now, { panel: "numbers" }));
    if (state.run !== before.run && before.loaded && getState().why.node)
      setState((now) => withWhy(now, { node: null }));
    askAboutFresh(getState());
    keepAnswered(getState());
  });
}

/** Once the user has turned Why off, another model's opening leaves it off. */
export async function followOpening({ status, link }: StatusChange): Promise<void> {
  const state = getState();
  const [run, ask, { on, asked }] = [runOf(state), status.opening_why, state.why];
  if (!ask || !run || run.shown !== status.opening || link?.has("recording")) return;
  if (asked.some(({ origin }) => origin === run.origin) || (asked.length > 0 && !on)) return;
  const position = ask.position ?? state.loaded?.info.answer_position;
  void pose({ ask: { ...ask, position }, origin: run.origin, edits: [] }).then(({ state: ending, report }) => {
    const alone = getState().why.asked.length === 1;
    if (ending === "failed" && !report && alone) setState((now) => withWhy(now, { on: false }));
  });
}

/** It opens on the first why of the recording that it draws. */
export function showReplaysWhys(): void {
  const [held, run] = [source().heldWhys ?? [], runOf(getState())];
  setState((start) => {
    let state = start;
    for (const { id, recording, drawn, report } of held) {
      const own = drawn && run ? { origin: run.origin, edits: editsOf(run) } : { origin: recording, edits: [] };
      const question = { id, ask: askOf({ recording }, report), title: titleOf(report), ...own };
      state = { ...state, ...withQuestion(state, question).changes };
    }
    const first = state.why.asked.find(({ id }) => id === held.find(({ drawn }) => drawn)?.id);
    return withWhy(state, { shown: first?.number ?? state.why.shown });
  });
}

export function whyQueries(state: State): Queries {
  const [shown, recording] = [state.workspace === "explore" ? shownWhy(state) : null, state.loaded?.info.id];
  if (!shown || !recording) return {};
  const { position } = shown.report.question;
  const now = query({
    key: ["whyNow", recording, position],
    fetch: () => source().view({ view: "predictions", recording, position, slot: "why" }),
    show: ({ value, problem }) =>
      setState({ whyNow: { recording, position, candidates: value?.header.predictions?.[position] ?? null, problem } }),
  });
  const dictionaries = routeQuery("GET /dictionaries", {}, ["why", shown.id], ({ value }) =>
    setState({ whyDictionaries: value?.map(({ name }) => name) ?? [] }),
  );
  return {
    "why/now": shown.edited && now,
    "why/dictionaries": state.connection === "open" && { ...dictionaries, background: true },
  };
}
