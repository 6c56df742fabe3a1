/** The verbs of `diff` that choose the two models. */

import type { HeldEntry } from "../../api/messages.generated";
import { Refusal } from "../../api/source";
import { heldAs, requireModel, server } from "../../shell/state/sources";
import { getState } from "../../shell/state/store";
import { bringBack, choose, derive, heldNamed, requireComparison, requireHeld } from "../state/choosing";
import { comparisonOf, heldOf, repairOf } from "../state/select";
import { askAgain } from "../state/sync";
import { show, type Verb } from "./verb";

function chosen(base: HeldEntry, tuned: HeldEntry): string {
  choose(base, tuned);
  if (getState().diff.view === "repair") show({ view: "scan" });
  return `Comparing ${tuned.model.id} with its base ${base.model.id}.`;
}

const models: Verb = async (args) => {
  const [base, tuned] = [args.next("the base model's name"), args.next("the tuned model's name")];
  args.end();
  server();
  return chosen(await heldNamed(base), await heldNamed(tuned));
};

/** The other side stays. Before any pair is chosen, it is the current model. */
const oneSide =
  (side: "base" | "tuned"): Verb =>
  async (args) => {
    const name = args.next("a model's name");
    args.end();
    const kept = comparisonOf(getState())?.[side === "base" ? "tuned" : "base"];
    const other = (kept && heldOf(getState(), kept)) ?? heldAs(getState(), requireModel().fingerprint);
    const own = await heldNamed(name);
    if (!other) throw new Refusal("No other model is loaded.");
    return side === "base" ? chosen(own, other) : chosen(other, own);
  };

const adapter: Verb = async (args) => {
  const name = args.left ? args.next("an adapter's name") : requireModel().fingerprint;
  args.end();
  const tuned = await heldNamed(name);
  const held = getState().status?.held.find(
    ({ derived }) => derived?.parent.handle === tuned.handle && !derived.repair,
  );
  return chosen(held ?? (await derive(tuned, null)), tuned);
};

const swap: Verb = async (args) => {
  args.end();
  const { base, tuned } = requireComparison();
  requireHeld(base, tuned);
  return chosen(await heldNamed(tuned.handle), await heldNamed(base.handle));
};

/** The models of what is on show. */
const load: Verb = async (args) => {
  args.end();
  const state = getState();
  const { base, tuned } = (state.diff.view === "repair" && repairOf(state)) || requireComparison();
  for (const model of [base, tuned]) if (model) await bringBack(model);
  askAgain();
  return "";
};

export const MODEL_VERBS = { models, base: oneSide("base"), tuned: oneSide("tuned"), adapter, swap, load };
