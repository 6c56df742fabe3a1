/** The plan as a document, as a command and as Python. The same plan gives the same text. */

import type { Act, ModelInfo } from "../../api/messages.generated";
import { fetchQuery, type Query } from "../../api/queries";
import { Refusal } from "../../api/source";
import { commandLine } from "../../shell/state/commandLine";
import { server } from "../../shell/state/sources";
import type { State } from "../../shell/state/store";
import { BUILT_IN, SAMPLED } from "./acting";
import { benchOf, distilledBy, keptLayers, measuredText, planQuestion, planSpec } from "./select";
import type { Bench } from "./types";

type Inputs = Pick<State, "status" | "prune" | "prunable">;

function subjectOf(state: Inputs): [Bench, ModelInfo] {
  const [bench, model] = [benchOf(state), state.status?.model];
  if (!bench || !model) throw new Refusal("No model that can be pruned is loaded.");
  return [bench, model];
}

export const actsOf = ({ log }: Bench): Act[] =>
  log
    .filter(({ commits }) => commits)
    .slice(-10_000)
    .map(({ actor, input, text }) => ({ actor, input, action: text.slice(0, 200) }));

export function planDocument(state: Inputs) {
  const [bench, { id, revision, fingerprint, dtype, n_layers }] = subjectOf(state);
  const [{ drop, heal }, distill] = [planSpec(bench.plan, bench.corpus), distilledBy(bench)];
  return {
    model: { id, revision, fingerprint, dtype, n_layers },
    drop,
    keep: keptLayers(bench),
    heal,
    ...(distill && { distill }),
    evaluate: measuredText(bench.corpus),
    acts: actsOf(bench),
  };
}

/** Lists of numbers stay on one line. */
export const planJson = (state: Inputs): string =>
  JSON.stringify(planDocument(state), null, 2).replace(/\[\n[\d,\s]+\]/g, (list) =>
    list.replace(/\s/g, "").replaceAll(",", ", "),
  ) + "\n";

export function defaultFolder({ subject, plan }: Bench): string {
  const name = subject.id.replace(/.*[/\\]/, "").replace(/[^\w.-]/g, "_");
  return `${name}-${subject.layers - plan.drop.length}-layers`;
}

export function shellCommand(state: Inputs, folder?: string): string {
  const [bench] = subjectOf(state);
  const [{ plan, corpus }, distill] = [bench, distilledBy(bench)];
  const words = [
    ...["--drop", plan.drop.join(",")],
    ...(corpus.source === SAMPLED ? [] : ["--corpus", corpus.source === BUILT_IN ? BUILT_IN : corpus.name]),
    ...["--window", corpus.window, "--skip", corpus.windows],
    ...(plan.heal ? ["--heal-windows", corpus.healWindows] : ["--no-heal"]),
    ...(distill ? ["--distill", distill.tokens] : []),
    ...["--out", folder || defaultFolder(bench)],
  ];
  return commandLine(state.status, "prune", words.map(String)) + "\n";
}

/** The server writes it, from the call that an export would run. */
export function pythonQuery(state: Inputs, folder?: string): Query<string> {
  const [bench, { id: model, revision, dtype }] = subjectOf(state);
  const job = { type: "prune" as const, ...planQuestion(bench, "export"), folder: folder || defaultFolder(bench) };
  const body = { steps: [], tasks: [{ model, revision, dtype, job }] };
  return { key: ["prune.python", body], fetch: () => server().text("POST /export/python", { body }) };
}

export const pythonCode = (state: Inputs, folder?: string): Promise<string> => fetchQuery(pythonQuery(state, folder));
