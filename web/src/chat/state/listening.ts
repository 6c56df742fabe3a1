/** Keeps the columns of the reply on show, and the picked word's trace, in step with the lenses on show. */

import type { LensInfo, Recommendation, Words } from "../../api/messages.generated";
import { isPassing, messageOf } from "../../api/source";
import { restore } from "../../shell/state/recordings";
import { cutShort } from "../../explore/state/reducers";
import { heldAs, server } from "../../shell/state/sources";
import { getState, setState, type State, store } from "../../shell/state/store";
import { gather, hear } from "./reducers";
import {
  editionOf,
  furthest,
  heardOf,
  readable,
  shownLenses,
  shownPlace,
  tokensSaid,
  traceKey,
  unfinishedReply,
} from "./select";
import type { Heard, LensId, Reply } from "./types";

/** The recordings and lenses for which a request is open, with a promise of something to show. */
const open = new Map<string, Promise<void>>();
/** What each was last asked for, so that a refusal isn't asked for again and again. */
const asked = new Map<string, string>();
const tracing = new Map<LensId, Promise<void>>();
let recommendedFor: string | null = null;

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
  const keys = lenses.map((lens) => `${recording}/${lens}`);
  for (const key of keys) open.set(key, Promise.resolve());
  try {
    await job();
  } finally {
    for (const key of keys) open.delete(key);
    sync();
  }
}

/** With no lens, it asks for whatever the server read while it held the reply's model. */
function fetchWords(recording: string, lens: LensId | null, underWay: boolean): void {
  const key = `${recording}/${lens}`;
  const note = (problem?: string) =>
    setState(({ heardProblems }) => ({ heardProblems: { ...heardProblems, [key]: problem } }));
  const read = async (showable: () => void) => {
    const take = collector();
    try {
      await restore(recording);
      if (getState().heardProblems[key]) note();
      if (underWay && recording === getState().chat.shown && !furthest(getState())) setState({ following: true });
      await server().listen({ type: "words", recording, lenses: lens ? [lens] : [] }, (words) => {
        take(words);
        if (underWay) showable();
      });
    } catch (error) {
      if (!isPassing(error)) note(messageOf(error));
    }
    open.delete(key);
    sync();
    showable();
  };
  open.set(key, new Promise((showable) => queueMicrotask(() => void read(showable))));
}

function syncWords(state: State, reply: Reply | undefined, lens: LensInfo | undefined): void {
  if (!reply || !lens) return;
  const [key, heard] = [`${reply.recording}/${lens.id}`, state.heard[reply.recording]?.[lens.id]];
  if (heard?.complete && editionOf(heard.lens) === editionOf(lens)) return void asked.delete(key);
  if (open.has(key) || asked.get(key) === editionOf(lens)) return;
  asked.set(key, editionOf(lens));
  fetchWords(reply.recording, lens.id, reply.ending === null);
}

function syncStoredWords(state: State, { recording }: Reply): void {
  const key = `${recording}/null`;
  if (furthest(state)?.complete || asked.has(key)) return;
  asked.set(key, "");
  fetchWords(recording, null, false);
}

function syncTrace(state: State, lens: LensInfo): void {
  const [heard, { word, shown }] = [heardOf(state, lens), state.chat];
  if (!heard?.complete || !word || !shown || tracing.has(lens.id)) return;
  const key = traceKey(state, heard);
  if (state.traces[lens.id]?.key === key) return;
  const fetched = restore(shown)
    .then(() => server().trace(shown, lens.id, word.id))
    .then(
      (trace) => ({ key, trace, problem: null }),
      (error: unknown) => ({ key, trace: null, problem: messageOf(error) }),
    )
    .then((result) => {
      tracing.delete(lens.id);
      setState(({ traces }) => ({ traces: { ...traces, [lens.id]: result } }));
    });
  tracing.set(lens.id, fetched);
}

function syncRecommendation({ status, recommended }: State): void {
  // Whether it is on disk may change with each load.
  const key = `${status?.model?.id} ${recommended === null}`;
  if (key === recommendedFor) return;
  recommendedFor = key;
  server()
    .json<Recommendation>("GET", "chat/recommended")
    .then((found) => {
      recommendedFor = `${status?.model?.id} false`;
      setState({ recommended: found });
    })
    .catch(() => undefined); // the model picker still works
}

function sync(): void {
  const state = getState();
  if (state.connection !== "open" || state.workspace !== "chat") return;
  syncRecommendation(state);
  const [reply, unfinished] = [shownPlace(state)?.reply, unfinishedReply(state)];
  if (reply && !readable(state) && !state.status?.loading) syncStoredWords(state, reply);
  for (const lens of readable(state) ? shownLenses(state) : []) {
    syncWords(state, reply, lens);
    syncTrace(state, lens);
  }
  // After a reload, the text of a reply that was under way comes with its words, on show or not.
  if (!state.busy) syncWords(state, unfinished, shownLenses(state, heldAs(state, unfinished?.model)?.lenses)[0]);
}

export function keepWordsFresh(): void {
  store.subscribe((state, before) => {
    const handles = ({ status }: State) => status?.held.map(({ handle }) => handle).join();
    const changed = state.connection !== before.connection || handles(state) !== handles(before);
    if (changed || state.chat.shown !== before.chat.shown || state.chat.lenses !== before.chat.lenses) asked.clear();
    if (changed && Object.values(state.traces).some((held) => held.problem)) setState({ traces: {} });
    else sync();
  });
}

/** Resolves when the reply on show can be drawn through any lens, or through all on show; or has failed. */
export async function wordsSettled(through: "any" | "all"): Promise<void> {
  const state = getState();
  if (state.workspace !== "chat" || (through === "any" && furthest(state)?.complete)) return;
  const lenses = [null, ...shownLenses(state).map(({ id }) => id)];
  await Promise.all(lenses.flatMap((lens) => open.get(`${state.chat.shown}/${lens}`) ?? []));
}

export async function traceSettled(): Promise<void> {
  for (let round = 0; round < 3 && tracing.size; round++) await Promise.all(tracing.values());
}
