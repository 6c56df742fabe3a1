/** Diff's state. Each pair of models has a comparison of its own, and each repair names the models that it is of. */

import * as z from "zod/mini";

import type * as Wire from "../../api/messages.generated";
import type { Result } from "../../probe/results/result";
import { look } from "../../probe/state/types";
import { field, group, id, index, list, maybe, message } from "../../shell/state/fields";

export const PICTURED = ["weights", "activations", "locate"] as const;
export const VIEWS = ["scan", ...PICTURED, "repair"] as const;
export const SIDES = ["base", "tuned", "repaired"] as const;
export const PURPOSES = ["undo", "keep"] as const;
export const COLOURINGS = ["stream", "blocks"] as const;
export const BUILTIN = { source: "built-in", name: "Built-in text" };

const derivation = message<Wire.Derivation>({ parent: z.looseObject({ handle: z.string(), name: z.string() }) });
const model = z.object({ handle: z.string(), name: z.string(), derived: maybe(derivation) });

const example = z.object({
  prompt: z.union([z.string(), z.array(index), z.array(message<Wire.ChatMessage>({ role: z.string() }))]),
  /** What a person knows it by. */
  text: z.string(),
  /** The scan's window that it is the start of. */
  window: maybe(index),
});

const corpus = z.object({ source: z.string(), name: z.string() });

const comparison = z.object({
  base: model,
  tuned: model,
  /** `typed` stands in for the source. */
  text: z.extend(corpus, { typed: maybe(z.string()), window: index, windows: index }),
  /** These three are null until the user chooses. They then follow from the worst disagreement. */
  trigger: maybe(index),
  example: maybe(example),
  page: maybe(index),
  /** The token in focus, by default the last. */
  position: maybe(index),
  undo: list(example),
  keep: list(example),
  looks: field(z.record(z.string(), look), {}),
  /** By slot, the latest job, and the `keyOf` its question. */
  jobs: field(z.record(z.string(), z.object({ id, key: z.string() })), {}),
});

const repair = z.object({
  number: index,
  title: z.string(),
  base: maybe(model),
  tuned: model,
  job: message<Wire.Diff & { id: string }>({ id, task: z.string() }),
  /** Whether it is no longer under way. */
  ended: field(z.boolean(), false),
  /** The server goes on writing when the tab leaves, so its outcome is asked for by `id`. */
  lastExport: maybe(z.object({ id, folder: z.string() })),
});

export const saved = z.object({
  diff: group({
    /** The one on show is the last. */
    comparisons: list(comparison),
    view: field(z.enum(VIEWS), "scan"),
    colouring: field(z.enum(COLOURINGS), "stream"),
    /** The text on which a repair should change nothing. */
    keepText: field(corpus, BUILTIN),
    repairs: list(repair),
    repair: maybe(index),
  }),
});

export const transient = {
  /** By the `keyOf` their question, which names its models; for a repair or an export, by its job's id. */
  diffAnswers: {} as Record<string, Progress | undefined>,
  /** The page of a scan, and the contexts of its trigger, with what they are of. */
  scanPage: null as Part<Wire.ScanWindow[]> | null,
  scanContexts: null as Part<Wire.ScanContext[]> | null,
  exportFolder: null as string | null,
};

declare module "../../shell/state/store" {
  interface Work extends z.infer<typeof saved> {}
  interface State extends Readonly<typeof transient> {}
}

export type DiffWork = z.infer<typeof saved.shape.diff>;
export type Comparison = z.infer<typeof comparison>;
export type Model = z.infer<typeof model>;
export type Example = z.infer<typeof example>;
export type Repair = z.infer<typeof repair>;
export type Side = (typeof SIDES)[number];
export type Purpose = (typeof PURPOSES)[number];
export type Pictured = (typeof PICTURED)[number];
/** A comparison has one job of each at a time. A side's is its reply. */
export type Slot = "scan" | "at" | Side | Pictured;
export type Question = Omit<Wire.Diff, "type" | "id" | "request">;

export interface Part<T> {
  of: string;
  value: T | null;
  problem: string | null;
}

export interface Done {
  state: "done";
  id: string;
  found: Wire.DiffResult;
  /** Its `data`. */
  result: Result | null;
}

export type Progress =
  /** A training has its curve so far. */
  | ({ state: "running"; result: Result | null } & Pick<Wire.JobStatus, "done" | "total" | "detail">)
  | Done
  | { state: "stopped" }
  | { state: "failed"; problem: string };
