/** Asking, and keeping the answer to the question on show up to date. One question is worked on at a time. */

import { isLost } from "../../api/jobs";
import type { AskWhy, WhyReport } from "../../api/messages.generated";
import { hasCode, isPassing, messageOf, Refusal, type WhyNews } from "../../api/source";
import { restore } from "../../shell/state/recordings";
import { server, source } from "../../shell/state/sources";
import { getState, setState, type State, until } from "../../shell/state/store";
import { comparedText, titleOf } from "../names";
import { askedInView, withAsked, withWhy } from "./select";
import type { Asked, Progress } from "./types";

const MOST_KEPT = 100;
const WAITING: Progress = { id: null, report: null, state: "queued", detail: "" };

interface Flight {
  number: number;
  stop: AbortController;
  /** Never rejects. */
  ended: Promise<void>;
}

let flight: Flight | null = null;
let lastEnded: Promise<void> = Promise.resolve();

const progressOf = (number: number): Progress => getState().whyAnswers[number] ?? WAITING;

const withProgress = ({ whyAnswers }: State, number: number, changes: Partial<Progress>) => ({
  whyAnswers: { ...whyAnswers, [number]: { ...(whyAnswers[number] ?? WAITING), ...changes } },
});

/** A link names only the answer, which then says what was asked. */
const isLinked = ({ ask }: Asked): boolean => ask.position === undefined;

export function askOf({ recording }: AskWhy, { question }: WhyReport): AskWhy {
  const { position, target_ids, against_ids: against, part } = question;
  return { recording, position, target: target_ids.length ? target_ids : comparedText(question), against, part };
}

function hear(state: State, number: number, { id, report, state: reached, detail }: WhyNews): Partial<State> {
  const asked = state.why.asked.find((each) => each.number === number);
  if (!asked) return {};
  const progress = withProgress(state, number, { state: reached, detail, ...(report && { id, report }) });
  const title = report ? titleOf(report) : asked.title;
  if (id === asked.id && title === asked.title) return progress;
  const ask = report && isLinked(asked) ? askOf(asked.ask, report) : asked.ask;
  return { ...progress, ...withAsked(state, number, { id, title, ask }) };
}

const isAble = ({ connection, status }: State): boolean =>
  connection === "replay" || (connection === "open" && !status?.loading);

async function fetchAnswer(asked: Asked, again: boolean, onNews: (news: WhyNews) => void, signal: AbortSignal) {
  const { id, ask } = asked;
  if (id && !again) {
    const cancel = () => void (getState().connection === "open" && server().jobs.cancel(id));
    signal.addEventListener("abort", cancel);
    // One that was cancelled before this tab came back to it is asked again, so its end is no news.
    const listener = (news: WhyNews) => onNews(news.state === "cancelled" ? { ...news, state: "running" } : news);
    const stored = await source()
      .followWhy(id, listener)
      .catch((error: unknown) => (isLost(error) ? null : Promise.reject(error)))
      .finally(() => signal.removeEventListener("abort", cancel));
    if (stored && (stored.state === "complete" || signal.aborted || isLinked(asked))) return stored;
    if (isLinked(asked)) throw new Refusal("This server doesn't have the why that the link names. Ask it again.");
  }
  const put = () => restore(ask.recording).then(() => source().why({ ...ask, again }, onNews, signal));
  // A server that was restarted meanwhile is asked once more, when its model is back.
  return put().catch((error: unknown) =>
    hasCode(error, "Interrupted") && !signal.aborted ? until(isAble).then(put) : Promise.reject(error),
  );
}

/** Let go of the question that is being worked on. What it has so far stays. */
export function pause(): void {
  const left = flight;
  if (!left) return;
  flight = null;
  left.stop.abort();
  setState((state) => (state.whyAnswers[left.number] ? withProgress(state, left.number, { state: "paused" }) : {}));
}

/** For a page that turns to other work, whose questions have the same numbers. The server's job goes on. */
export function forgetFlight(): void {
  [flight, lastEnded] = [null, Promise.resolve()];
}

function start(asked: Asked, changes: Partial<State> = {}, again = false): Flight {
  const [left, { number }] = [flight, asked];
  const own: Flight = (flight = { number, stop: new AbortController(), ended: Promise.resolve() });
  left?.stop.abort();
  setState((state) => {
    const paused = { ...state, ...(left && withProgress(state, left.number, { state: "paused" })) };
    return { ...changes, ...withProgress(paused, number, { state: "queued", detail: "" }) };
  });
  const onNews = (news: WhyNews) => void (flight === own && setState((state) => hear(state, number, news)));
  const fail = (error: unknown) => {
    const ending = { state: isPassing(error) ? "paused" : "failed", detail: messageOf(error) } as const;
    if (flight === own) setState((state) => withProgress(state, number, ending));
  };
  // The same question has the same id, so a cancel that is still on its way would hit the new job.
  own.ended = lastEnded
    .then(() => (flight === own ? fetchAnswer(asked, again, onNews, own.stop.signal).then(onNews) : undefined))
    .catch(fail)
    .then(() => void (flight === own && (flight = null)));
  lastEnded = own.ended;
  return own;
}

/** Fetch the answer to the question on show, if it is missing: after a reload, or on coming back to it. */
export function keepAnswered(state: State): void {
  const asked = askedInView(state);
  const progress = asked && state.whyAnswers[asked.number];
  if (asked && isAble(state) && flight?.number !== asked.number && (!progress || progress.state === "paused"))
    start(asked);
}

/** Resolves when the question on show has been answered, stopped, or left for another. */
export const answered = async (): Promise<void> => flight?.ended;

export function stopAsking(): boolean {
  flight?.stop.abort();
  return flight !== null;
}

const sameAsk = (a: AskWhy, b: AskWhy): boolean =>
  (["recording", "position", "target", "like", "against", "part"] as const).every(
    (name) => JSON.stringify(a[name] ?? null) === JSON.stringify(b[name] ?? null),
  );

export type Question = Pick<Asked, "ask" | "origin" | "edits"> & Partial<Pick<Asked, "parent" | "id" | "title">>;

/** The state with a question on show. One that was asked before keeps its place, its groups and its options. */
export function withQuestion(state: State, question: Question): { asked: Asked; changes: Pick<State, "why"> } {
  const { asked: before } = state.why;
  const known = before.find(({ id, ask }) => (question.id ? id === question.id : sameAsk(ask, question.ask)));
  const number = Math.max(0, ...before.map((each) => each.number), ...Object.keys(state.whyAnswers).map(Number)) + 1;
  const asked = known ?? { number, id: null, parent: null, title: "", groups: null, ...question };
  // One that gave way before it had any answer is not worth coming back to.
  const kept = known ? before : [...before.filter(({ title }) => title).slice(1 - MOST_KEPT), asked];
  return { asked, changes: withWhy(state, { on: true, asked: kept, shown: asked.number, node: null, panel: "why" }) };
}

/** Show a question and work out its answer. If it fails, the panel says why. */
export async function pose(question: Question): Promise<Progress> {
  const { asked, changes } = withQuestion(getState(), question);
  if (flight?.number === asked.number || progressOf(asked.number).state === "complete") {
    setState(changes);
    if (flight?.number === asked.number) await flight.ended;
  } else await start(asked, changes).ended;
  return progressOf(asked.number);
}

/** The same, but a question that is refused leaves the page as it was. */
export async function ask(question: Question): Promise<Progress> {
  const { why } = getState();
  const progress = await pose(question);
  if (progress.state !== "failed") return progress;
  if (!progress.report) setState({ why });
  throw new Refusal(progress.detail);
}

/** Ask the same with other options, or with none afresh. If that is refused, the earlier answer stays. */
export async function askAgain(asked: Asked, options: Partial<AskWhy> | null): Promise<Progress> {
  const { number } = asked;
  const [before, changed] = [
    progressOf(number),
    { ...asked, id: null, ask: { ...asked.ask, until: "names" as const, ...options } },
  ];
  await start(changed, withAsked(getState(), number, changed), !options && before.state === "complete").ended;
  const after = progressOf(number);
  if (after.state !== "failed") return after;
  if (before.state === "complete")
    setState((state) => ({
      ...withAsked(state, number, { id: asked.id, ask: asked.ask }),
      ...withProgress(state, number, before),
    }));
  throw new Refusal(after.detail);
}
