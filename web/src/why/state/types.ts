/** Why's state: the questions that were asked, and the reports that answer them. Explore and Chat share it. */

import * as z from "zod/mini";

import type { AskWhy, Candidate, WhyReport } from "../../api/messages.generated";
import type { WhyNews } from "../../api/source";
import { field, group, id, index, list, maybe, message } from "../../shell/state/fields";

export const DEFAULT_NODES = 30;

const asked = z.object({
  number: index,
  ask: message<AskWhy>({ recording: id }),
  /** What the server keeps the answer under. Null until it has taken the question. */
  id: maybe(z.string()),
  /** The run or reply that it belongs to: its recording without the edits that were laid over it. */
  origin: id,
  /** The run's edits at the time, in words. Null if a link said only that they were others. */
  edits: maybe(z.array(z.string())),
  /** For the why of a part: the why in which that was found. */
  parent: maybe(index),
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
    shown: maybe(index),
    /** The name of the selected part, or `groupKey` of a group. */
    node: maybe(z.string()),
    view: field(z.enum(["model", "graph"]), "model"),
    collapsed: field(z.boolean(), true),
    /** Which half of the side panel is on show while Why is on. */
    panel: field(z.enum(["why", "numbers"]), "why"),
  }),
});

export interface Progress {
  id: string | null;
  report: WhyReport | null;
  /** A "paused" one gave way to another question, or lost its connection. It goes on when it is shown again. */
  state: WhyNews["state"] | "paused" | "failed";
  /** What is being worked out, or why it failed. */
  detail: string;
}

export const transient = {
  /** By the number of what was asked. */
  whyAnswers: {} as Record<number, Progress | undefined>,
  whyHover: null as string | null,
  /** What the run on show predicts at the why's token, once its edits have changed. */
  whyNow: null as {
    recording: string;
    position: number;
    candidates: Candidate[] | null;
    problem: string | null;
  } | null,
  whyDictionaries: [] as string[],
};

declare module "../../shell/state/store" {
  interface Work extends z.infer<typeof saved> {}
  interface State extends Readonly<typeof transient> {}
}

export type WhyWork = z.infer<typeof saved.shape.why>;
export type Asked = z.infer<typeof asked>;
