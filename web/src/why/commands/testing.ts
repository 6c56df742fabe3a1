/** Removing and scaling a why's parts, as ordinary edits of the run. */

import type { WhyPart } from "../../api/messages.generated";
import { offering, Refusal } from "../../api/source";
import { layEdit } from "../../explore/commands/intervening";
import { nextTokens } from "../../explore/commands/running";
import { detailsSettled } from "../../explore/state/details";
import { requireRun, setEdits } from "../../explore/state/editing";
import { type Arguments, numberIn, requireLoaded } from "../../shell/commands/arguments";
import { requireIdle } from "../../shell/state/recordings";
import { serverWithModel } from "../../shell/state/sources";
import { getState, setState } from "../../shell/state/store";
import { counted, isEditable, partName, partNamed, quoted, unitOf } from "../names";
import { isWorking, laidSince, removedParts } from "../state/select";
import { type Answered, type Chosen, chosenIn, requireAnswered, requireAsked } from "./shown";

/** In a model that writes, a part after the question's token read the answer's first tokens, which the run may lack. */
function requireInRun({ report: { question } }: Answered, parts: WhyPart[]): void {
  const { token_ids, n_positions, model } = requireLoaded().info;
  if (!model.traits.generates) return;
  const last = Math.max(...parts.map(({ position }) => position));
  const read = question.target_ids.slice(0, Math.max(0, last - question.position));
  if (last >= n_positions || read.some((id, step) => token_ids[question.position + 1 + step] !== id))
    throw new Refusal("That acts inside the answer, whose tokens this run doesn't have. Run the prompt with them.");
}

async function lay(shown: Answered, name: string, chosen: WhyPart[], factor: number): Promise<string> {
  const live = serverWithModel();
  const parts = chosen.filter(isEditable);
  if (!parts.length) throw new Refusal("Only heads, neurons, experts and features can be removed or scaled.");
  if (parts.every((part) => removedParts(getState()).has(partName(part))))
    throw offering(`This run is without ${name} already.`, "Put back", "why restore");
  requireInRun(shown, parts);
  requireIdle();
  const before = requireRun().shown;
  const replacements = await live.json("POST /whys/{key}/edits", { key: shown.id, body: { parts, factor } });
  const [first] = replacements;
  if (!first || requireRun().shown !== before)
    throw new Refusal("Another run is on show now, so the edit was not made.");
  const positions = [...new Set(parts.map(({ position }) => position))].sort((a, b) => a - b);
  setState({ position: shown.report.question.position, playing: false });
  return layEdit({
    text: `${name} ${factor ? `scaled by ${factor}` : "set to zero"}`,
    spec: { site: first.site, op: factor ? "scale" : "zero", positions },
    replacements,
    removes: factor ? [] : parts.map(partName),
    own: false,
  });
}

function layOn(shown: Answered, { key, nodes }: Chosen, factor: number): Promise<string> {
  const [parts, one] = [nodes.map(({ part }) => part), partNamed(key)];
  return lay(shown, one ? unitOf(one) : `${key} (${counted(parts.filter(isEditable))})`, parts, factor);
}

export function remove(args: Arguments): Promise<string> {
  const shown = requireAnswered();
  const chosen = args.left ? chosenIn(args, shown) : null;
  args.end();
  if (chosen) return layOn(shown, chosen, 0);
  const { proof, question } = shown.report;
  if (!proof && isWorking(getState().whyAnswers[shown.asked.number]))
    throw new Refusal("The culprits are still being looked for.");
  if (!proof?.found) throw new Refusal("This why has no culprits. Name a part to remove, such as head 9.9@7.");
  const behind = question.part ? unitOf(question.part) : quoted(question.target);
  return lay(shown, `${counted(proof.culprits)} behind ${behind}`, proof.culprits, 0);
}

export function scale(args: Arguments): Promise<string> {
  const shown = requireAnswered();
  const factor = numberIn(args.next("a factor"), "The factor", -1e6, 1e6);
  const chosen = chosenIn(args, shown);
  args.end();
  return layOn(shown, chosen, factor);
}

export async function putBack(args: Arguments): Promise<string> {
  args.end();
  serverWithModel();
  const run = requireRun();
  const laid = laidSince(run, requireAsked());
  if (!laid.length) throw new Refusal("No part has been removed or scaled since this why was asked.");
  await setEdits(run.edits.filter((edit) => !laid.includes(edit)));
  await detailsSettled();
  return `Put back. Now: ${nextTokens(3)}`;
}
