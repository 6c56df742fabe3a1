/** Keeps the table of methods, the form's tokens and the result on show in step with the model and the form. */

import type { AlignedPair, AlignRequest, MethodInfo } from "../../api/messages.generated";
import { messageOf } from "../../api/source";
import { server } from "../../shell/state/sources";
import { getState, setState, type State, store } from "../../shell/state/store";
import { chosenOptions, tidied } from "./request";
import { outcomesSettled, syncOutcomes } from "./running";
import { methodOf, pairsOf, taskOf } from "./select";

const TYPING_MS = 150;

const modelKey = ({ status, sourceName }: State): string =>
  `${sourceName} ${status?.model?.id} ${status?.model?.fingerprint} ${status?.model?.dtype}`;

let listedFor: string | null = null;
let listing: Promise<void> = Promise.resolve();

function syncMethods(state: State): void {
  const key = `${modelKey(state)} ${state.status?.lenses.map((lens) => lens.id).join()}`;
  if (key === listedFor) return;
  listedFor = key;
  const asked = state.status?.model ? server().json<MethodInfo[]>("GET", "probe/methods") : Promise.resolve([]);
  listing = asked.then(
    (methods) => void (key === listedFor && setState({ methods, refusal: null })),
    (error: unknown) => void (key === listedFor && setState({ methods: [], refusal: messageOf(error) })),
  );
}

function ruleOf(state: State): Omit<AlignRequest, "pairs"> {
  const method = methodOf(state);
  const { align, uneven } = method ? chosenOptions(method, state) : ({} as Record<string, unknown>);
  return { align, uneven } as Omit<AlignRequest, "pairs">;
}

/** By rule and pair, so that a keystroke sends one pair and not the whole file. */
let known = new Map<string, AlignedPair>();
let wanted: { pairs: unknown; rule: string } | null = null;
let timer: ReturnType<typeof setTimeout> | undefined;
let aligning: Promise<void> = Promise.resolve();

async function align(): Promise<void> {
  const [state, asked] = [getState(), wanted];
  const pairs = pairsOf(state);
  const keyed = pairs.map(tidied).map((pair) => ({ pair, key: JSON.stringify([asked?.rule, pair]) }));
  const lacking = keyed.filter(({ key }) => !known.has(key));
  try {
    const body: AlignRequest = { pairs: lacking.map(({ pair }) => pair), ...ruleOf(state) };
    const found = lacking.length ? await server().json<AlignedPair[]>("POST", "probe/align", body) : [];
    if (asked !== wanted) return;
    found.forEach((row, index) => known.set(lacking[index]?.key ?? "", row));
    const rows = keyed.flatMap(({ key }) => known.get(key) ?? []);
    known = new Map(rows.map((row, index) => [keyed[index]?.key ?? "", row]));
    setState({ aligned: { pairs, rows, problem: null } });
  } catch (error) {
    if (asked === wanted) setState({ aligned: { pairs, rows: [], problem: messageOf(error) } });
  }
}

function alignNow(): void {
  clearTimeout(timer);
  timer = undefined;
  aligning = align();
}

function syncAlignment(state: State): void {
  if (state.workspace !== "probe" || !state.status?.model || taskOf(state) === "classify") return;
  const [pairs, rule] = [pairsOf(state), modelKey(state) + JSON.stringify(ruleOf(state))];
  if (wanted?.pairs === pairs && wanted.rule === rule) return;
  wanted = { pairs, rule };
  clearTimeout(timer);
  timer = setTimeout(alignNow, TYPING_MS);
}

export function keepProbeFresh(): void {
  store.subscribe((state) => {
    if (state.connection !== "open") return void ([listedFor, wanted] = [null, null]);
    syncMethods(state);
    syncAlignment(state);
    syncOutcomes(state);
  });
}

export const methodsSettled = (): Promise<void> => listing;

/** Resolves when what Probe shows has arrived, or has failed. */
export async function probeSettled(): Promise<void> {
  if (getState().workspace !== "probe") return;
  await listing;
  if (timer !== undefined) alignNow();
  await Promise.all([aligning, outcomesSettled()]);
}
