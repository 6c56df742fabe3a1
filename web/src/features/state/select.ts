/** Which index and unit are on show, what must be fetched for them, and whether what is held still answers that. */

import type { IndexEntry, UnitCard } from "../../api/messages.generated";
import { keyOf } from "../../api/queries";
import type { Route, RouteRequest } from "../../api/routes";
import { currentRun } from "../../explore/state/select";
import { routeQuery } from "../../shell/state/fetching";
import type { State } from "../../shell/state/store";
import type { Answer, FeaturesWork, Question, Slot, Values } from "./types";

export const MOST_FOUND = 50;

export const withFeatures = ({ features }: State, changes: Partial<FeaturesWork>): Pick<State, "features"> => ({
  features: { ...features, ...changes },
});

/** Explore, with its scene on show: the Features view would cover it. */
export const toScene = (state: State): Partial<State> => ({
  workspace: "explore",
  playing: false,
  ...withFeatures(state, { open: false }),
});

export const nounOf = ({ units }: IndexEntry): "neuron" | "feature" => (units === "neurons" ? "neuron" : "feature");
export const isTranscoder = ({ site, output_site }: IndexEntry): boolean => site !== output_site;
export const inTower = ({ site }: IndexEntry): boolean => site.startsWith("vision.");
export const neuronSite = (layer: number): string => `blocks.${layer}.mlp.hook_post`;

const fingerprintOf = ({ status }: State): string | undefined => status?.model?.fingerprint;
const NONE: IndexEntry[] = [];

/** The loaded model's, and never another's. */
export function indexesOf(state: State): IndexEntry[] {
  const held = state.indexAnswers.indexes;
  return (held?.subject === listQuestion(state).subject && held?.value) || NONE;
}

/** As commands spell it: its site, unless another index shares that. */
export const nameOf = (state: State, { id, site }: IndexEntry): string =>
  indexesOf(state).some((other) => other.site === site && other.id !== id) ? id : site;

const preferred = ({ features }: State, among: IndexEntry[]): IndexEntry | undefined =>
  among.find(({ id }) => id === features.index) ?? among.find((entry) => nounOf(entry) === "feature") ?? among[0];

export const chosenIndex = (state: State): IndexEntry | undefined => preferred(state, indexesOf(state));

export const pickedUnit = (state: State): number | null =>
  chosenIndex(state)?.id === state.features.index ? state.features.unit : null;

/** The recording on show, if the loaded model made it. An index says nothing of another model's. */
export const ownRecording = (state: State): string | null =>
  state.loaded && state.loaded.info.model.fingerprint === fingerprintOf(state) ? state.loaded.info.id : null;

/** Whether an edit of the run on show sets this unit to zero, at any token. */
export const isAblated = (state: State, { id }: IndexEntry, unit: number): boolean =>
  (currentRun(state)?.edits ?? []).some(({ spec }) => spec?.params?.index === id && spec.params.unit === unit);

export const browsing = ({ workspace, features }: State): boolean => workspace === "explore" && features.open;

export function neuronIndex(state: State): IndexEntry | undefined {
  const { selection } = state;
  if (selection?.kind !== "neuron" || !ownRecording(state)) return undefined;
  return indexesOf(state).find((entry) => entry.site === neuronSite(selection.layer) && nounOf(entry) === "neuron");
}

/** The indexes of dictionaries in the layer that level 3 shows. */
export const layerDictionaries = (state: State): IndexEntry[] =>
  state.view.level === 3 && ownRecording(state)
    ? indexesOf(state).filter((entry) => entry.layer === state.view.layer && nounOf(entry) === "feature")
    : NONE;

/** The index whose active units are listed. */
export const activeIndex = (state: State): IndexEntry | undefined =>
  browsing(state) ? chosenIndex(state) : preferred(state, layerDictionaries(state));

const question = <R extends Route>(
  state: State,
  subject: unknown,
  route: R,
  request: RouteRequest<R>,
  also?: unknown,
) => ({
  subject: JSON.stringify([fingerprintOf(state), subject]),
  ...routeQuery(route, request, [fingerprintOf(state), also]),
});

export const listQuestion = (state: State) => question(state, null, "GET /indexes", {});

/** A recording that lacks the site, as a pruned model's may, still leaves the rest of the card. */
function cardQuestion(state: State, entry: IndexEntry | undefined, unit: number | null): Question<UnitCard> | null {
  if (!entry || unit === null) return null;
  const [route, card] = ["GET /indexes/{key}/units/{unit}", { key: entry.id, unit }] as const;
  const [plain, recording] = [
    question(state, card, route, card),
    state.workspace === "explore" && !state.busy && ownRecording(state),
  ];
  if (!recording) return plain;
  return {
    ...question(state, card, route, { ...card, recording }, state.loaded?.info.n_positions),
    fallback: plain.fetch,
  };
}

const QUESTIONS: { [S in Slot]: (state: State) => Question<Values[S]> | null } = {
  indexes(state) {
    const inExplore = state.features.open || state.selection?.kind === "neuron" || state.view.level === 3;
    return state.workspace === "chat" || inExplore ? listQuestion(state) : null;
  },
  dictionaries: (state) =>
    browsing(state) && pickedUnit(state) === null ? question(state, null, "GET /dictionaries", {}) : null,
  found(state) {
    const entry = state.workspace === "chat" || browsing(state) ? chosenIndex(state) : undefined;
    const search = entry && { key: entry.id, q: state.features.query, most: MOST_FOUND };
    return search ? question(state, search, "GET /indexes/{key}/search", search) : null;
  },
  spelling(state) {
    const text = state.features.query;
    return text && QUESTIONS.found(state) ? question(state, text, "GET /tokens", { text }) : null;
  },
  active(state) {
    const [entry, recording] = [activeIndex(state), ownRecording(state)];
    if (!entry || inTower(entry) || !recording || state.workspace !== "explore") return null;
    return question(state, entry.id, "GET /indexes/{key}/active", {
      key: entry.id,
      recording,
      position: state.position,
    });
  },
  card: (state) =>
    state.workspace === "chat" || browsing(state) ? cardQuestion(state, chosenIndex(state), pickedUnit(state)) : null,
  neuron: (state) =>
    state.workspace === "explore" ? cardQuestion(state, neuronIndex(state), state.selection?.index ?? null) : null,
};

export const SLOTS = Object.keys(QUESTIONS) as Slot[];

export const questionOf = (state: State, slot: Slot): Question<unknown> | null =>
  fingerprintOf(state) && ["explore", "chat"].includes(state.workspace) ? QUESTIONS[slot](state) : null;

export interface Shown<T> extends Pick<Answer<T>, "value" | "problem"> {
  /** Whether it is of the token and the recording on show. */
  current: boolean;
}

export function answerOf<S extends Slot>(state: State, slot: S): Shown<Values[S]> {
  const [asked, held] = [questionOf(state, slot), state.indexAnswers[slot]];
  if (!asked || !held || held.subject !== asked.subject) return { value: null, problem: null, current: false };
  const current = held.key === keyOf(asked);
  return { value: held.value, problem: current ? held.problem : null, current };
}
