/** Choosing the two models, and having the server hold them. */

import { newId } from "../../api/jobs";
import type { DiffResult, HeldEntry, NamedModel } from "../../api/messages.generated";
import { offering, Refusal } from "../../api/source";
import { heldCalled } from "../../shell/commands/models";
import { refreshStatus } from "../../shell/state/opening";
import { heldAs, server, shortName } from "../../shell/state/sources";
import { getState, setState, type State } from "../../shell/state/store";
import { withPair } from "./reducers";
import { comparisonOf, heldOf, missingOf, modelOf } from "./select";
import type { Comparison, Model } from "./types";

export function choose(base: HeldEntry, tuned: HeldEntry): void {
  const context = Math.min(...[base, tuned].map(({ model }) => model.context_length ?? Infinity));
  setState((state) => withPair(state, modelOf(base), modelOf(tuned), context));
}

/** Two models that are held are compared at once: the first that was loaded is the base, unless it is an adapter. */
export function chooseByDefault(state: State): void {
  if (state.workspace !== "diff" || comparisonOf(state) || state.connection !== "open" || state.status?.loading) return;
  const plain = state.status?.held.filter(({ derived, model }) => !derived && model.traits.causal) ?? [];
  const [base, ...others] = plain.toSorted((a, b) => Number(a.adapter) - Number(b.adapter));
  const tuned = others.findLast(({ model }) => model.n_layers === base?.model.n_layers);
  if (base && tuned) choose(base, tuned);
}

export function requireComparison(): Comparison {
  server();
  const comparison = comparisonOf(getState());
  if (!comparison) throw new Refusal("No two models are chosen. `diff models <base> <tuned>` chooses them.");
  return comparison;
}

export function requireHeld(...models: (Model | null)[]): void {
  const [missing] = missingOf(getState(), ...models);
  if (missing) throw offering(`${shortName(missing.name)} isn't loaded, or has changed since.`, "Load it", "diff load");
}

async function loaded(name: string, like?: string): Promise<HeldEntry> {
  const { state } = await server().jobs.start({ type: "load", id: newId(), name, keep: true, like });
  if (state === "cancelled") throw new Refusal(`Loading ${name} was cancelled.`);
  await refreshStatus();
  const held = heldAs(getState(), getState().status?.model?.fingerprint);
  if (!held) throw new Refusal(`${name} was unloaded meanwhile.`);
  return held;
}

/** One that isn't held is loaded beside the others. */
export const heldNamed = async (name: string): Promise<HeldEntry> => heldCalled(name) ?? loaded(name);

/** A model that shares the weights of `parent`: with a repair, or else without its adapter. */
export async function derive(parent: Pick<Model, "handle">, repair: string | null): Promise<HeldEntry> {
  const { result } = await server().jobs.start({
    type: "diff",
    id: newId(),
    task: "hold",
    model: parent.handle,
    repair,
  });
  await refreshStatus();
  const made = (result as DiffResult | null)?.held;
  const held = made && heldOf(getState(), made);
  if (!held) throw new Refusal("That was cancelled.");
  return held;
}

/** That very model, as after a restart. */
export async function bringBack(model: Model | NamedModel): Promise<void> {
  if (heldOf(getState(), model)) return;
  const derived = "derived" in model ? model.derived : null;
  if (derived) await bringBack(derived.parent);
  const held = await (derived ? derive(derived.parent, derived.repair) : loaded(model.name, model.handle));
  if (held.handle !== model.handle)
    throw new Refusal(`${model.name} has changed since this work was done. Choose it anew to compare it as it is now.`);
}
