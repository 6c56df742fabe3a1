/** What follows from the state. */

import type { Candidate, EditSpec, LayerInfo, RecordingInfo, Unit } from "../../api/messages.generated";
import type { Batch } from "../../api/source";
import { oneLine, plural, sameUnit, shorten } from "../../charts/text";
import type { Loaded, State } from "../../shell/state/store";
import type { Details, PageEdit, Run } from "./types";

export const HEAT_PARTS = 4;
export const MODEL_WINDOW = 96;
export const LAYER_WINDOW = 48;

/** Too many for a lane of arcs each. Then `LANES` have one at a time: those around the head in focus. */
export const hasManyHeads = (heads: number): boolean => heads > 16;
export const LANES = 8;

export const headInFocus = ({ selection, view }: Pick<State, "selection" | "view">): number =>
  selection && inHead(selection) ? selection.index : view.head;

export const currentRun = (state: State): Run | undefined => state.runs.find((run) => run.number === state.run);

export const MOST_NAME_CHARACTERS = 80;

/** A run's name, or else its text: of a branch, from where it parts; with an image, what follows that. */
export function titleOf({ name, tokens, at, image }: Run, most: number): string {
  if (name) return shorten(name, most);
  if (at !== null) return `…${shorten(oneLine(tokens.slice(at)), most)}`;
  return (
    shorten(oneLine(image ? tokens.slice(image.wordsFrom) : tokens), most) || shorten(image?.name || "an image", most)
  );
}

/** What sets a run apart from the plain model, such as " (pruned, 2 edits)". Empty if nothing does. */
export function alterationsOf(run: Run | undefined): string {
  const marks = [run?.planEdits && "pruned", run?.edits.length && plural(run.edits.length, "edit")].filter(Boolean);
  return marks.length ? ` (${marks.join(", ")})` : "";
}

/** The two sides of a comparison, B first. */
export function comparedRuns({ runs, run, compare }: Pick<State, "runs" | "run" | "compare">): string[] {
  return [run, compare].map((side) => `run ${side}${alterationsOf(runs.find(({ number }) => number === side))}`);
}

/** The part of an edit from one position on. */
function from(start: number, spec: EditSpec): EditSpec[] {
  const { positions } = spec;
  if (Array.isArray(positions)) return positions.some((position) => position >= start) ? [spec] : [];
  const own = positions && typeof positions === "object" ? positions : null;
  return [{ ...spec, positions: { ...own, start: Math.max(start, own?.start ?? 0) } }];
}

/** What the server is sent for these edits. */
export const specsOf = (edits: PageEdit[]): EditSpec[] =>
  edits.flatMap(({ spec, replacements }) => {
    if (!spec || !replacements) return spec ?? [];
    const { positions } = spec;
    const start = positions && typeof positions === "object" && !Array.isArray(positions) ? positions.start : null;
    return start ? replacements.flatMap((each) => from(start, each)) : replacements;
  });

/** How many edits the server has for these. One that came with a recording has no spec, and is one. */
export const serverEdits = (edits: PageEdit[]): number =>
  specsOf(edits).length + edits.filter(({ spec }) => !spec).length;

/** The last position that exists at the playhead. All of the prompt is there from frame 0. */
export const frameEnd = (info: RecordingInfo, position: number): number => Math.max(position, info.prompt_length - 1);

export const heatAt = ({ heat, info }: Loaded, layer: number, part: number, position: number): number =>
  heat[(layer * HEAT_PARTS + part) * info.n_positions + position] ?? NaN;

/** Level 1 of a comparison. It has one more part, how far the stream moved. */
export const changeAt = ({ header, data }: Batch, layer: number, part: number, position: number): number =>
  data[(layer * (HEAT_PARTS + 1) + part) * (header.shape[2] ?? 0) + position] ?? NaN;

/** Level 1 of a why. Tokens that were generated since it was fetched have no score. */
export function scoreAt({ header, data }: Batch, layer: number, part: number, position: number): number {
  const length = header.shape[2] ?? 0;
  return position < length ? (data[(layer * HEAT_PARTS + part) * length + position] ?? NaN) : -Infinity;
}

export const layerOf = (state: Pick<State, "loaded" | "view">): LayerInfo | undefined =>
  state.loaded?.info.model.layers[state.view.layer];

export const inHead = ({ kind }: Unit): boolean => kind === "head" || kind === "edge";
export const inMlp = ({ kind }: Unit): boolean => kind === "neuron" || kind === "expert";

/** The recording that the pictures subtract, if a comparison is on. */
export function against(state: State): string | null {
  if (state.compare === null) return null;
  if (state.compare === "unedited") return currentRun(state)?.baseline ?? null;
  return state.runs.find((run) => run.number === state.compare)?.shown ?? null;
}

/** The recording that the side panel contrasts with: the compared one, or else the run without its edits. */
export const contrasted = (state: State): string | null => against(state) ?? currentRun(state)?.baseline ?? null;

export function predictionsAt({
  loaded,
  position,
  details,
}: Pick<State, "loaded" | "position" | "details">): Candidate[] | null {
  const fetched = details.predictions?.header;
  return (
    loaded?.predictions[position] ??
    (fetched?.recording === loaded?.info.id ? fetched?.predictions?.[position] : null) ??
    null
  );
}

type Selecting = Pick<State, "selection" | "details">;

/** The selected head's pattern, or in a long prompt its rows around the focus. In a generation it may be a few tokens behind. */
export const patternOf = ({ selection, details: { pattern } }: Selecting): Batch | undefined =>
  selection && inHead(selection) && pattern?.query?.layer === selection.layer && pattern.query.head === selection.index
    ? pattern
    : undefined;

export const inspectionOf = ({ selection, details: { inspection } }: Selecting): Details["inspection"] =>
  selection && inspection && sameUnit(inspection.unit, selection) ? inspection : undefined;

function rootOf(runs: Run[], run: Run): Run {
  const parent = run.parent === null ? undefined : runs.find((other) => other.number === run.parent);
  return parent ? rootOf(runs, parent) : run;
}

/** A run's root and all that branched from it. */
export function familyOf(state: State): Run[] {
  const current = currentRun(state);
  const root = current && rootOf(state.runs, current);
  return state.runs.filter((run) => rootOf(state.runs, run) === root);
}

/** What was typed for the run on show, or for the one that it branched from. Null if it came from elsewhere. */
export function typedPrompt(state: State): { origin: string | null; text: string | null; chat: boolean } {
  const current = currentRun(state);
  const origin = current ? rootOf(state.runs, current).origin : null;
  const job = state.steps.find((step) => step.job.id === origin)?.job;
  const prompt = job && "prompt" in job ? job.prompt : [];
  if (typeof prompt === "string") return { origin, text: prompt, chat: false };
  const [only] = prompt.length === 1 ? prompt : [];
  const text = typeof only === "object" && typeof only.content === "string" ? only.content : null;
  return { origin, text, chat: text !== null };
}

/** How many positions a recording will have once its generation is over. */
export function plannedLength(info: RecordingInfo, busy: State["busy"]): number {
  const growing = busy?.recording === info.id && info.stop_reason === null;
  const most =
    Math.min(
      info.prompt_length + (busy?.maxTokens ?? 0),
      (info.source_length || 0) + (info.model.context_length ?? Infinity),
    ) - 1;
  return growing ? Math.max(info.n_positions, most) : info.n_positions;
}

/** Whether a layer has nothing to open, as a Mamba block: level 2 then shows what it adds at each token. */
export const isBare = (layer: LayerInfo | undefined): boolean =>
  Boolean(layer?.no_attention && layer.no_neurons && !layer.has_heads);
