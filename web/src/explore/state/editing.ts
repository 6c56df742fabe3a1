/** Edits laid over a run. Its tokens stay as they are, so every position can be compared; `branch` lets them change. */

import type { EditSpec } from "../../api/messages.generated";
import { Refusal } from "../../api/source";
import { scopeOf } from "../../charts/text";
import { newId, perform } from "../../shell/state/recordings";
import { getState, setState } from "../../shell/state/store";
import { addRun, showing, showRun } from "./recordings";
import { updateRun } from "./reducers";
import { currentRun, serverEdits, specsOf } from "./select";
import type { PageEdit, Run } from "./types";
import { imagesOf } from "../../shell/state/images";

/** How the sites of a vision tower begin. Their positions are patches, and not tokens. */
export const TOWER = "vision.";

function firstPosition(positions: EditSpec["positions"]): number {
  if (Array.isArray(positions)) return Math.min(...positions);
  return positions && typeof positions === "object" ? (positions.start ?? 0) : 0;
}

/** A branch inherits its parent's edits, and may end before one of them: `length` is how many positions it has. */
export function describeEdit({ text, spec }: PageEdit, length = Infinity): string {
  if (!spec) return text;
  const unreached = firstPosition(spec.positions) >= length;
  return text + scopeOf(spec) + (unreached ? ` (no effect: this run ends at token ${length - 1})` : "");
}

export function requireRun(): Run {
  const run = currentRun(getState());
  if (!run) throw new Refusal("Nothing has been run yet. Type a prompt, and run it.");
  return run;
}

/** The edits that a new prompt runs under: this tab's, of the current run, that aren't tied to one of its tokens. */
export function carriedEdits(): { edits: PageEdit[]; specs: EditSpec[]; left: PageEdit[] } {
  const state = getState();
  const run = currentRun(state);
  const kept = run && run.model === state.status?.model?.id ? run.edits : [];
  const reaches = (spec: EditSpec) =>
    !Array.isArray(spec.positions) && (!spec.site.startsWith(TOWER) || imagesOf(state).length > 0);
  const edits = kept.flatMap((edit) =>
    edit.spec && reaches(edit.spec) ? [{ ...edit, spec: { ...edit.spec, positions: null }, own: true }] : [],
  );
  const left = kept.filter(({ spec }) => !spec || !reaches(spec));
  return { edits, specs: specsOf(edits), left };
}

const rerun = (run: Run, keep: number) => ({
  type: "rerun" as const,
  id: newId(),
  recording: run.origin,
  keep: run.planEdits + keep,
});

/** The run's tokens under its first `keep` own edits and no others. */
async function withOwnEdits(run: Run, keep: number): Promise<string> {
  if (keep === run.originEdits) return run.origin;
  if (keep === 0 && run.baseline) return run.baseline;
  return (await perform(rerun(run, keep), "Running without edits")).id;
}

/** Give the run that made a recording a baseline, if it has edits. The user may have turned to another meanwhile. */
export async function addBaseline(origin: string): Promise<void> {
  const run = getState().runs.find((each) => each.origin === origin);
  if (!run?.edits.length || run.baseline) return;
  const baseline = await withOwnEdits(run, 0);
  setState((state) => updateRun(state, run.number, { baseline }));
}

export async function setEdits(edits: PageEdit[]): Promise<void> {
  const run = requireRun();
  const [keep, added] = [serverEdits(edits.filter((edit) => edit.own)), specsOf(edits.filter((edit) => !edit.own))];
  const shown = added.length
    ? (await perform({ ...rerun(run, keep), edits: added }, "Running with edits")).id
    : await withOwnEdits(run, keep);
  const changes = { edits, shown, baseline: edits.length ? await withOwnEdits(run, 0) : null };
  await showRun({ ...run, ...changes }, "keep", (state) => ({
    ...updateRun(state, run.number, changes),
    compare: state.compare === "unedited" && !edits.length ? null : state.compare,
  }));
}

/** A resample of the whole recording, cut to the positions from `start` to before `stop`. It has a row for each. */
function resampledWithin(edit: PageEdit, spec: EditSpec, start: number, stop: number): PageEdit {
  const cut = <T>(rows: T[]) => rows.slice(start, stop);
  const positions = cut(spec.positions as number[]);
  if (!positions.length)
    throw new Refusal(`The branch would begin after "${describeEdit(edit)}". Undo that edit, or branch earlier.`);
  const replacements = edit.replacements?.map((each) => ({
    ...each,
    positions,
    tensors: { value: cut(each.tensors?.value as unknown[]) },
  }));
  return { ...edit, spec: { ...spec, positions }, replacements };
}

/** A laid edit as it applies to a branch that feeds these positions. One that was given a token stays at it. */
function inBranch(edit: PageEdit, start: number, stop: number): PageEdit {
  const { spec } = edit;
  if (!spec) return edit;
  if (spec.site.startsWith(TOWER))
    throw new Refusal(
      `The image was read before the branch, so "${edit.text}" can't begin there. Generate anew under it.`,
    );
  if (!Array.isArray(spec.positions)) return { ...edit, spec: { ...spec, positions: spec.positions ?? { start } } };
  if (edit.replacements && !edit.removes && spec.positions.length > 1) return resampledWithin(edit, spec, start, stop);
  if (spec.positions.some((position) => position >= stop))
    throw new Refusal(
      `The branch would end before "${describeEdit(edit)}". Undo that edit, or make a later or longer branch.`,
    );
  return edit;
}

/**
 * Keep the first `at` tokens and run on. Edits laid over the run move to the branch, and apply from the last kept token
 * on. The run is left as the branch found it, without them, so that comparing the two shows what they did.
 */
export async function branch(at: number, maxTokens: number): Promise<void> {
  const run = requireRun();
  const own = run.edits.filter((edit) => edit.own);
  const added = run.edits
    .filter((edit) => !edit.own)
    .map((edit) => ({ ...inBranch(edit, at - 1, at + maxTokens - 1), own: true }));
  const recording = await withOwnEdits(run, serverEdits(own));
  const job = { type: "branch" as const, id: newId(), recording, at, max_tokens: maxTokens, edits: specsOf(added) };
  const left = { edits: own, shown: recording, baseline: own.length ? run.baseline : null };
  await perform(
    job,
    "Branching",
    showing("end", (state, info) =>
      addRun({ ...state, ...updateRun(state, run.number, left) }, info, [...own, ...added], { parent: run.number, at }),
    ),
  );
  await addBaseline(job.id);
}
