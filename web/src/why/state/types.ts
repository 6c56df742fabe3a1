/** Why's state: the questions that were asked, and the reports that answer them. Explore and Chat share it. */

import * as z from "zod/mini";

import type { JobStatus, WhyPart, WhyReport } from "../../api/messages.generated";
import { field, group, id, index, list, maybe, message } from "../../shell/state/fields";

export const DEFAULT_NODES = 30;

const asked = z.object({
  /** Of its job, under which the server keeps the answer. */
  id,
  recording: id,
  /** The run or reply that it belongs to, which is `recording` without the edits laid over it; and all its edits in words. */
  origin: id,
  edits: list(z.string()),
  /** Where the prediction is made. */
  position: index,
  /** Text, or token ids. Null for the model's own choice. */
  target: maybe(z.union([z.string(), z.array(index)])),
  against: maybe(z.union([z.string(), index])),
  /** For the why of a part: the part, and the why in which it was found. */
  part: maybe(message<WhyPart>({ kind: z.string(), position: index })),
  parent: maybe(id),
  dictionary: maybe(z.string()),
  nodes: field(index, DEFAULT_NODES),
  /** The question in words, once it has been answered. */
  title: field(z.string(), ""),
  /** The user's, by the names of their parts. Null until they have made one. */
  groups: maybe(z.array(z.object({ name: z.string(), nodes: z.array(z.string()) }))),
});

export const saved = z.object({
  why: group({
    on: field(z.boolean(), false),
    asked: list(asked),
    /** If it belongs to another run, the latest why of the run on show stands in. */
    shown: maybe(id),
    /** The selected part's name, and those that were added to it for a group. */
    node: maybe(z.string()),
    marked: list(z.string()),
    view: field(z.enum(["model", "graph"]), "model"),
    collapsed: field(z.boolean(), true),
  }),
});

export interface Progress {
  report: WhyReport | null;
  /** Null until the server has taken the job. */
  status: Pick<JobStatus, "state" | "detail"> | null;
  problem: string | null;
}

export const transient = {
  /** By the id of what was asked. */
  whyAnswers: {} as Record<string, Progress | undefined>,
  whyHover: null as string | null,
};

declare module "../../shell/state/store" {
  interface Work extends z.infer<typeof saved> {}
  interface State extends Readonly<typeof transient> {}
}

export type WhyWork = z.infer<typeof saved.shape.why>;
export type Asked = z.infer<typeof asked>;
