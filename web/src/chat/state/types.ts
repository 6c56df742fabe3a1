/** Chat's state. */

import * as z from "zod/mini";

import type * as Wire from "../../api/messages.generated";
import { amount, field, group, id, index, list, maybe } from "../../shell/state/fields";
import { picture } from "../../shell/state/store";

/** Best first. */
export const LENS_IDS = ["jacobian", "tuned", "logit"] as const;
export type LensId = (typeof LENS_IDS)[number];

/** Its text is kept here, so that a chat can be read and continued without its recordings. */
const reply = z.object({
  recording: id,
  kind: z.enum(["original", "changed", "control"]),
  label: z.string(),
  parent: maybe(id),
  position: maybe(index),
  model: z.string(),
  text: z.string(),
  /** `text` taken apart, if the model reasons before it answers. */
  sections: list(z.object({ kind: z.enum(["reasoning", "content", "call", "marker"]), text: z.string() })),
  /** The stop reason. Null while it is being written. */
  ending: maybe(z.string()),
  notice: maybe(z.string()),
  /** Those that its changes act on. */
  layers: z.optional(z.array(index)),
});

const turn = z
  .object({ user: z.string(), images: z.optional(z.array(picture)), replies: z.array(reply), chosen: index })
  .check(z.refine(({ chosen, replies }) => chosen < replies.length));

export const saved = z.object({
  chat: group({
    turns: list(turn),
    /** The chats that were put aside, oldest first. */
    earlier: list(z.array(turn)),
    /** The recording of the reply on show, and the playhead in it. */
    shown: maybe(id),
    position: field(index, 0),
    /** One or two. With none chosen, the best there is. */
    lenses: list(z.enum(LENS_IDS)),
    word: maybe(z.object({ id: index, text: z.string() })),
    view: field(z.enum(["cloud", "trace"]), "cloud"),
    damping: field(z.boolean(), true),
    calligram: field(z.boolean(), true),
    hold: field(z.boolean(), false),
    /** The replies that `hold` hides until the playhead reaches the end. */
    withheld: list(id),
    /** The changed reply whose control is still to be run. */
    controlDue: maybe(id),
    sampling: group({ max_tokens: field(index, 80), temperature: field(amount, 0), seed: field(index, 0) }),
    /** The name of a thinking choice. If the model doesn't offer it, the least that it does offer holds. */
    thinking: field(z.string(), "off"),
    draft: field(z.string(), ""),
  }),
});

export const transient = {
  /** By recording, then lens. */
  heard: {} as Record<string, Partial<Record<LensId, Heard>>>,
  /** Why a reply couldn't be read, by recording and lens with a slash between. */
  heardProblems: {} as Record<string, string | undefined>,
  /** The picked word's exact numbers. `key` says what they are of; `trace` is null if the server refused. */
  traces: {} as Partial<Record<LensId, { key: string; trace: Wire.Trace | null; problem: string | null }>>,
  /** Whether the playhead keeps up with the words as they arrive. */
  following: false,
  /** A message that the server hasn't begun to answer. */
  sending: null as string | null,
  recommended: null as Wire.Recommendation | null,
  fetchingLens: false,
};

declare module "../../shell/state/store" {
  interface Work extends z.infer<typeof saved> {}
  interface State extends Readonly<typeof transient> {}
}

export type ChatWork = z.infer<typeof saved.shape.chat>;
export type Reply = z.infer<typeof reply>;
export type Turn = z.infer<typeof turn>;
export type Sampling = ChatWork["sampling"];
export type Picked = NonNullable<ChatWork["word"]>;

/** One reply through one lens: every column so far, from the turn's first. */
export interface Heard {
  lens: Wire.LensInfo;
  columns: Wire.Column[];
  reused: number;
  complete: boolean;
}
