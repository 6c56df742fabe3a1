/** Keeps the columns of the reply on show, and the picked word's trace, in step with the lenses on show. */

import type { LensInfo, Words } from "../../api/messages.generated";
import { type Queries, query } from "../../api/queries";
import { cutShort } from "../../explore/state/reducers";
import { queriesSettled, routeQuery, syncQueries } from "../../shell/state/fetching";
import { restore } from "../../shell/state/recordings";
import { heldAs, server } from "../../shell/state/sources";
import { getState, setState, type State, until } from "../../shell/state/store";
import { gather, hear } from "./reducers";
import {
  editionOf,
  furthest,
  heardOf,
  isUnread,
  readable,
  readerOf,
  shownLenses,
  shownPlace,
  tokensSaid,
  traceKey,
  unfinishedReply,
} from "./select";
import type { Heard, LensId, Reply } from "./types";

/** The recordings and lenses, with a slash between, whose columns a running job brings itself. */
const brought = new Set<string>();

/** A handler for one request's messages. Columns that are being read again stay on show until the new ones are whole. */
export function collector(): (words: Words) => void {
  const gathered = new Map<LensId, Heard>();
  return (words) => {
    const heard = gather(gathered.get(words.lens.id), words);
    gathered.set(words.lens.id, heard);
    const before = getState().heard[words.recording]?.[words.lens.id];
    if (heard.complete || heard.columns.length > (before?.columns.length ?? -1))
      setState((state) => hear(state, words, heard));
    const kept = words.stop_reason === "cancelled" && tokensSaid(heard.columns);
    if (kept) setState(({ steps }) => ({ steps: cutShort(steps, words.recording, kept) }));
  };
}

/** While `job` runs it brings these columns itself. */
export async function bringing(recording: string, lenses: LensId[], job: () => Promise<void>): Promise<void> {
  for (const lens of lenses) brought.add(`${recording}/${lens}`);
  try {
    await job();
  } finally {
    for (const lens of lenses) brought.delete(`${recording}/${lens}`);
    syncQueries();
  }
}

/** With no lens, it asks for whatever the server read while it held the reply's model. */
function wordsQuery(state: State, { recording, ending, model }: Reply, lens: LensInfo | null): Queries {
  const name = `${recording}/${lens?.id ?? null}`;
  const heard = lens ? state.heard[recording]?.[lens.id] : furthest(state);
  if (brought.has(name) || (heard?.complete && (!lens || editionOf(heard.lens) === editionOf(lens)))) return {};
  const note = (problem?: string) =>
    setState(({ heardProblems }) => ({ heardProblems: { ...heardProblems, [name]: problem } }));
  const underWay = lens !== null && ending === null;
  const fetch = async () => {
    await restore(recording);
    if (getState().heardProblems[name]) note();
    if (underWay && recording === getState().chat.shown && !furthest(getState())) setState({ following: true });
    await server().listen({ type: "words", recording, lenses: lens ? [lens.id] : [] }, collector());
    return true;
  };
  const key = ["words", name, lens && editionOf(lens), heldAs(state, model)?.handle] as const;
  return { [`words/${name}`]: { key, fetch, show: ({ problem }) => problem && note(problem), background: underWay } };
}

function traceQuery(state: State, lens: LensInfo): Queries {
  const [heard, { word, shown }, held] = [heardOf(state, lens), state.chat, state.traces[lens.id]];
  // A trace reads every token, which is what Stop was pressed to end.
  const key = heard?.complete && !heard.columns.some(isUnread) && traceKey(state, heard);
  if (!key || !word || !shown || (held?.key === key && held.trace)) return {};
  const traced = query({
    key: ["trace", lens.id, key, readerOf(state)?.handle],
    fetch: () => restore(shown).then(() => server().trace(shown, lens.id, word.id)),
    show: ({ value: trace, problem }) =>
      setState(({ traces }) => ({ traces: { ...traces, [lens.id]: { key, trace, problem } } })),
  });
  return { [`trace/${lens.id}`]: traced };
}

export function chatQueries(state: State): Queries {
  const { connection, workspace, status, busy } = state;
  if (connection !== "open" || workspace !== "chat") return {};
  const [reply, unfinished] = [shownPlace(state)?.reply, busy ? undefined : unfinishedReply(state)];
  const [first] = shownLenses(state, heldAs(state, unfinished?.model)?.lenses);
  // Whether it is on disk may change with each load. If this fails, the model picker still works.
  const recommended = routeQuery("GET /chat/recommended", {}, status?.model?.id, ({ value }) =>
    setState({ recommended: value }),
  );
  return Object.assign(
    { recommended: { ...recommended, background: true } },
    reply && !readable(state) && !status?.loading && wordsQuery(state, reply, null),
    ...(reply && readable(state)
      ? shownLenses(state).flatMap((lens) => [wordsQuery(state, reply, lens), traceQuery(state, lens)])
      : []),
    // After a reload, the text of a reply that was under way comes with its words, on show or not.
    unfinished && first && wordsQuery(state, unfinished, first),
  ) as Queries;
}

/** Resolves when the reply on show can be drawn through any lens, or through all on show; or has failed. */
export async function wordsSettled(through: "any" | "all"): Promise<void> {
  const state = getState();
  if (state.workspace !== "chat" || (through === "any" && furthest(state)?.complete)) return;
  const underWay = shownPlace(state)?.reply.ending === null;
  await Promise.race([
    queriesSettled(`words/${state.chat.shown}/`),
    ...(underWay ? [until((now) => Boolean(furthest(now)))] : []),
  ]);
}

export const traceSettled = (): Promise<void> => queriesSettled("trace/");
