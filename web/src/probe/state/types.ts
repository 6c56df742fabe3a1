/** Probe's part of the state. */

import type { Address } from "../results/cells";
import type { Result } from "../results/result";
import type * as Wire from "../../api/messages.generated";
import { EXAMPLE_PAIRS } from "./examples";

export type Options = NonNullable<Wire.Probe["options"]>;
export type Task = Wire.ModelInfo["task"];

/** How a result is being looked at. Null is the result's own default. */
export interface Look {
  quantity: string | null;
  example: number | null;
  cell: Address | null;
  /** Of a circuit: its size, and the selected node or edge. */
  size: number | null;
  picked: string | null;
}

/** A method that was run. The server holds its result, and this is enough to make it again. */
export interface Entry extends Pick<Wire.ProbeStep, "model" | "revision" | "dtype"> {
  number: number;
  title: string;
  /** Its options, as the command spells them. */
  settings: string;
  request: Omit<Wire.Probe, "pairs"> & { id: string };
  /** Its pairs, as an index into `sets`. */
  set: number;
  /** The number of the answer whose word it explains. */
  parent: number | null;
  ending: "done" | "cancelled" | null;
  look: Look;
}

export interface ProbeWork {
  /** Each kind of model has inputs of its own: an image's class is no answer to a sentence. */
  pairs: Record<Task, Wire.PairSpec[]>;
  /** The pair in the form. */
  pair: number;
  method: Record<Task, string>;
  options: Record<string, Options>;
  /** Each list of pairs that was run, once: a long one under every result would fill the tab's storage. */
  sets: Wire.PairSpec[][];
  entries: Entry[];
  shown: number | null;
}

export interface Outcome extends Pick<Wire.ProbeUpdate, "done" | "total" | "detail" | "final" | "seconds"> {
  result: Result | null;
}

export const PAIR_PARTS = ["clean", "corrupt", "answer", "wrong"] as const;
/** What the user said about a file's columns. The server finds the rest by their names. */
export type ColumnChoice = Partial<Record<(typeof PAIR_PARTS)[number] | "answers", string>>;

export interface ProbeState {
  /** The file that was loaded last, kept so that it can be read with other columns. */
  pairFile: (Omit<Wire.PairFile, "pairs"> & { file: Blob; name: string; chosen: ColumnChoice }) | null;
  methods: Wire.MethodInfo[];
  /** The tokens of these pairs, which the form may have moved on from. */
  aligned: { pairs: Wire.PairSpec[]; rows: Wire.AlignedPair[]; problem: string | null } | null;
  /** By the request's id. */
  outcomes: Record<string, Outcome>;
  outcomeProblems: Record<string, string | undefined>;
  /** Why the last run was refused. */
  refusal: string | null;
}

export const FRESH_LOOK: Look = { quantity: null, example: null, cell: null, size: null, picked: null };

export const FRESH_PROBE: ProbeWork = {
  pairs: {
    text: EXAMPLE_PAIRS.names.pairs,
    "vision-language": [{ clean: "What is in this picture? Answer briefly." }],
    classify: [{ clean: "" }],
  },
  pair: 0,
  method: { text: "patch", "vision-language": "answers", classify: "regions" },
  options: {},
  sets: [],
  entries: [],
  shown: null,
};

export const NO_OUTCOMES = { outcomes: {}, outcomeProblems: {}, refusal: null, pairFile: null };
export const IDLE_PROBE: ProbeState = { methods: [], aligned: null, ...NO_OUTCOMES };
