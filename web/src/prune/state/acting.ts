/** The two entry points to the bench: one for people and their scripts, and one for agents. Each stamps the actor. */

import type { CorpusEntry, ModelInfo, Prunable } from "../../api/messages.generated";
import { fetchQuery, type Query } from "../../api/queries";
import { Refusal } from "../../api/source";
import { routeQuery } from "../../shell/state/fetching";
import { serverWithModel } from "../../shell/state/sources";
import { getState, setState, type State } from "../../shell/state/store";
import { continuesText, givesWords } from "../../shell/state/traits";
import { initialBench, reduce } from "./reducer";
import { benchOf } from "./select";
import type { Action, AgentAction, Bench, Corpus, Input, PruneWork } from "./types";

export const SAMPLED = "sampled";
export const BUILT_IN = "built-in";
const SHORT_TEXT = 20;

/** What is read until the user chooses a text. Only a model that continues plain text can write its own. */
export const usualText = (model: ModelInfo | null | undefined): Pick<Corpus, "source" | "name"> =>
  !model || continuesText(model)
    ? { source: SAMPLED, name: "Self-sampled text" }
    : { source: BUILT_IN, name: "Built-in sample text" };

export const isUsualText = (source: string): boolean => source === SAMPLED || source === BUILT_IN;

export const withPrune = ({ prune }: State, changes: Partial<PruneWork>): Pick<State, "prune"> => ({
  prune: { ...prune, ...changes },
});

const withBench = (state: State, bench: Bench) =>
  withPrune(state, { benches: { ...state.prune.benches, [bench.subject.fingerprint]: bench } });

/** Healing wants several times more tokens than the model is wide. Sampled text is slow to make, so it gets fewer. */
export function corpusFor(
  model: ModelInfo,
  { source, name }: Pick<CorpusEntry, "source" | "name">,
  window = Math.min(isUsualText(source) ? 64 : 256, model.context_length ?? Infinity),
): Corpus {
  const byText = !givesWords(model); // a window is then one text, and those are often short
  const filled = byText ? Math.min(window, SHORT_TEXT) : window;
  const healWindows = Math.min(4096, Math.ceil(((source === SAMPLED ? 3 : 10) * model.d_model) / filled));
  return { source, name, window, windows: !byText ? 4 : source === BUILT_IN ? 16 : 32, healWindows };
}

export function requireBench(): Bench {
  serverWithModel();
  const state = getState();
  const bench = benchOf(state);
  if (bench) return bench;
  const problem = state.prunable?.fingerprint === state.status?.model?.fingerprint && state.prunable?.problem;
  throw new Refusal(
    problem
      ? `This model can't be pruned: ${problem}. Load another.`
      : "The server doesn't answer. Check that `rikugan serve` is running.",
  );
}

/** Asks whether the current model can be pruned, and sets up its bench. Null once that is known. */
export function benchQuery(state: State): Query<Prunable> | null {
  const { status, prunable } = state;
  const model = status?.model;
  if (!model || benchOf(state) || (prunable?.problem && prunable.fingerprint === model.fingerprint)) return null;
  const { id, fingerprint, n_layers: layers } = model;
  return routeQuery("GET /prune", {}, fingerprint, ({ value, problem }) => {
    const now = getState();
    if (now.status?.model?.fingerprint !== fingerprint) return;
    if (!value) return setState({ benchProblem: problem });
    const { benches } = now.prune;
    const older = benches[fingerprint] ?? benches[model.sampled_fingerprint ?? ""]; // its choices hold; all is measured anew
    const corpus = corpusFor(model, usualText(model));
    const paired = model.layers.flatMap(({ role }, layer) => (role === "decoder" ? [layer] : []));
    const bench = older
      ? { ...older, subject: { ...older.subject, fingerprint } }
      : initialBench({ id, fingerprint, layers, fixed: value.fixed, ...(paired.length && { paired }), corpus });
    setState({ prunable: { ...value, fingerprint }, benchProblem: null, ...(!value.problem && withBench(now, bench)) });
  });
}

/** The current model's bench, which the first call sets up. It refuses a model that can't be pruned. */
export async function openBench(): Promise<Bench> {
  serverWithModel();
  for (let asked = benchQuery(getState()); asked; asked = benchQuery(getState())) await fetchQuery(asked);
  return requireBench();
}

/** On any model's bench, loaded or not. */
export function actOn(before: Bench, action: Action, input: Input): Bench {
  const actor = input === "agent" || input === "script" ? input : "person";
  const after = reduce(before, action, { actor, input, time: Date.now() });
  if (after !== before) setState((state) => withBench(state, after));
  return after;
}

export const act = (action: Action, input: Input): Bench => actOn(requireBench(), action, input);

/** Whatever it is given, it is recorded as the agent's, and the reducer refuses all but the four actions. */
export const actAsAgent = (action: AgentAction): Bench => act(structuredClone(action), "agent");
