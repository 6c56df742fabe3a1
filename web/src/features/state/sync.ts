/** Keeps `indexAnswers` in step with what is on show. Each slot has one request in flight, so scrubbing skips ahead. */

import type { IndexEntry } from "../../api/messages.generated";
import { messageOf, Refusal } from "../../api/source";
import { server, serverWithModel } from "../../shell/state/sources";
import { getState, setState, store } from "../../shell/state/store";
import { resumeBuilding } from "./building";
import { indexesOf, listQuestion, questionOf, SLOTS } from "./select";
import type { Answer, Question, Slot } from "./types";

const fetching = new Map<Slot, Promise<void>>();

async function fetchAnswer({ paths, ...asked }: Question): Promise<Answer<unknown>> {
  let problem = null;
  for (const path of paths) {
    try {
      return { ...asked, value: await server().json("GET", path), problem };
    } catch (error) {
      problem = messageOf(error);
    }
  }
  return { ...asked, value: null, problem };
}

function ask(slot: Slot, asked: Question): void {
  const from = getState().sourceName;
  const arrive = (answer: Answer<unknown>) => {
    fetching.delete(slot);
    setState(({ indexAnswers, sourceName }) =>
      sourceName === from ? { indexAnswers: { ...indexAnswers, [slot]: answer } } : {},
    );
  };
  fetching.set(slot, fetchAnswer(asked).then(arrive));
}

function sync(): void {
  const state = getState();
  if (state.connection !== "open" || state.status?.loading) return;
  for (const slot of SLOTS) {
    const asked = fetching.has(slot) ? null : questionOf(state, slot);
    if (asked && asked.key !== state.indexAnswers[slot]?.key) ask(slot, asked);
  }
  resumeBuilding(state);
}

export const lookAgain = (): void => setState(({ indexEdition }) => ({ indexEdition: indexEdition + 1 }));

export function keepFeaturesFresh(): void {
  store.subscribe((state, before) => {
    // A server that is back, or a recording that has been made again, may answer what failed before.
    const back = state.connection === "open" && before.connection !== "open";
    const remade = state.loaded !== before.loaded && !state.busy;
    if (back || (remade && Object.values(state.indexAnswers).some(({ problem }) => problem))) lookAgain();
    else sync();
  });
}

/** Resolves when all that is on show has arrived, or has failed. A card waits for the list, so it takes rounds. */
export async function featuresSettled(): Promise<void> {
  for (let round = 0; round < 4 && fetching.size; round++) await Promise.all(fetching.values());
}

/** The loaded model's indexes, whether or not anything on show needs them. */
export async function listIndexes(): Promise<IndexEntry[]> {
  serverWithModel();
  while (fetching.has("indexes")) await fetching.get("indexes");
  const [asked, before] = [listQuestion(getState()), getState().indexAnswers.indexes];
  if (before?.key !== asked.key || before.problem) {
    ask("indexes", asked);
    await fetching.get("indexes");
  }
  const problem = getState().indexAnswers.indexes?.problem;
  if (problem) throw new Refusal(problem);
  return indexesOf(getState());
}
