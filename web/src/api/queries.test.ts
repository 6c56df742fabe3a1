import { afterEach, expect, test } from "vitest";

import { fetchQuery, forgetQueries, type Query, QuerySlots, refresh, retryFailed } from "./queries";
import { Refusal } from "./source";

const tick = () => new Promise((done) => setTimeout(done));

/** A server that answers when it is told to. */
function rig() {
  const requests: { id: number; signal?: AbortSignal; answer(): void; fail(error: Error): void }[] = [];
  const shown: (number | string | null)[] = [];
  const ask = (id: number, more: { abortable?: boolean; background?: boolean } = {}): Query<number> => ({
    key: ["token", id],
    background: more.background,
    fetch: (context) =>
      new Promise((resolve, fail) =>
        requests.push({ id, signal: more.abortable ? context.signal : undefined, answer: () => resolve(id), fail }),
      ),
    show: ({ value, problem }) => shown.push(problem ?? value),
  });
  const answer = (index: number) => (requests[index].answer(), tick());
  return { slots: new QuerySlots(), requests, shown, ask, answer, asked: () => requests.map(({ id }) => id) };
}

afterEach(forgetQueries);

test("a slot has one request in flight, skips ahead to the latest, and then asks for nothing", async () => {
  const { slots, ask, asked, answer, shown } = rig();
  for (const token of [1, 2, 3, 4]) slots.want({ slot: ask(token) });
  let settled = false;
  void slots.settled().then(() => (settled = true));
  expect(asked()).toEqual([1]);
  await answer(0);
  expect([asked(), settled]).toEqual([[1, 4], false]);
  await answer(1);
  slots.want({ slot: ask(4) });
  await tick();
  expect([asked(), shown, settled]).toEqual([[1, 4], [1, 4], true]);
});

test("an answer that is no longer wanted, or is another source's, never shows", async () => {
  const { slots, ask, asked, answer, shown } = rig();
  slots.want({ slot: ask(1) });
  slots.want({});
  await answer(0);
  const alone = fetchQuery(ask(2)).catch(({ code }) => code);
  forgetQueries();
  slots.want({ slot: ask(2) });
  await answer(1);
  expect([asked(), shown, await alone]).toEqual([[1, 2, 2], [], "Closed"]);
});

test("a refusal shows and is not asked for again until told, and a lost connection shows nothing", async () => {
  const { slots, ask, asked, requests, shown } = rig();
  slots.want({ slot: ask(1) });
  requests[0].fail(new Refusal("No such layer."));
  await slots.settled();
  slots.want({ slot: ask(1) });
  expect([asked(), shown]).toEqual([[1], ["No such layer."]]);
  retryFailed();
  requests[1].fail(new Refusal("Gone.", "Disconnected"));
  await slots.settled();
  expect(shown).toEqual(["No such layer."]);
});

test("after a change on the server, an answer that was on its way is dropped", async () => {
  const { slots, ask, answer, shown } = rig();
  slots.want({ slot: ask(1) });
  refresh("token");
  await answer(0);
  expect(shown).toEqual([]);
  await answer(1);
  expect(shown).toEqual([1]);
});

test("those who ask the same share one request, which stops when the last has left", async () => {
  const { slots, ask, asked, requests } = rig();
  const [slow, agent] = [ask(1, { abortable: true, background: true }), new AbortController()];
  slots.want({ slot: slow });
  await slots.settled();
  const waiting = fetchQuery(slow, agent.signal).catch(({ code }) => code);
  slots.want({});
  expect([asked(), requests[0].signal.aborted]).toEqual([[1], false]);
  agent.abort();
  expect([await waiting, requests[0].signal.aborted]).toEqual(["Cancelled", true]);
});
