/** The Chat workspace's part of the state. */

import type * as Wire from "../../api/messages.generated";

/** Best first. */
export const LENS_IDS = ["jacobian", "tuned", "logit"] as const;
export type LensId = (typeof LENS_IDS)[number];

/** Its text is kept here, so that a chat can be read and continued without its recordings. */
export interface Reply extends Wire.ChatReply {
  model: string;
  text: string;
  /** `text` taken apart, if the model reasons before it answers. */
  sections: Wire.Section[];
  /** The stop reason. Null while it is being written. */
  ending: string | null;
  notice: string | null;
}

export interface Turn extends Wire.ChatTurn {
  replies: Reply[];
}

export interface Sampling {
  max_tokens: number;
  temperature: number;
  seed: number;
}

export type Picked = Pick<Wire.Word, "id" | "text">;

/** What is kept across reloads and in investigations. */
export interface ChatWork {
  turns: Turn[];
  /** The chats that were put aside, oldest first. */
  earlier: Turn[][];
  /** The recording of the reply on show, and the playhead in it. */
  shown: string | null;
  position: number;
  /** One or two. With none chosen, the best there is. */
  lenses: LensId[];
  word: Picked | null;
  view: "cloud" | "trace";
  damping: boolean;
  calligram: boolean;
  hold: boolean;
  /** The replies that `hold` hides until the playhead reaches the end. */
  withheld: string[];
  sampling: Sampling;
  /** The name of a thinking choice. If the model doesn't offer it, the least that it does offer holds. */
  thinking: string;
  draft: string;
}

/** One reply through one lens: every column so far, from the turn's first. */
export interface Heard {
  lens: Wire.LensInfo;
  columns: Wire.Column[];
  reused: number;
  complete: boolean;
}

export interface ChatState {
  /** By recording, then lens. */
  heard: Record<string, Partial<Record<LensId, Heard>>>;
  /** Why a reply couldn't be read, by recording and lens with a slash between. */
  heardProblems: Record<string, string | undefined>;
  /** The picked word's exact numbers. `key` says what they are of; `trace` is null if the server refused. */
  traces: Partial<Record<LensId, { key: string; trace: Wire.Trace | null; problem: string | null }>>;
  /** Whether the playhead keeps up with the words as they arrive. */
  following: boolean;
  /** A message that the server hasn't begun to answer. */
  sending: string | null;
  recommended: Wire.Recommendation | null;
  fetchingLens: boolean;
}

export const FRESH_CHAT: ChatWork = {
  turns: [],
  earlier: [],
  shown: null,
  position: 0,
  lenses: [],
  word: null,
  view: "cloud",
  damping: true,
  calligram: true,
  hold: false,
  withheld: [],
  sampling: { max_tokens: 80, temperature: 0, seed: 0 },
  thinking: "off",
  draft: "",
};

export const IDLE_CHAT: ChatState = {
  heard: {},
  heardProblems: {},
  traces: {},
  following: false,
  sending: null,
  recommended: null,
  fetchingLens: false,
};
