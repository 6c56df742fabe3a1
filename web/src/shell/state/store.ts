/** The page's state. It works without React; commands change it, and components only read it. */

import { createStore } from "zustand/vanilla";

import type { PaletteName } from "../../charts/palettes";
import type * as Wire from "../../api/messages.generated";
import type { Batch } from "../../api/source";
import { type ChatState, type ChatWork, FRESH_CHAT, IDLE_CHAT } from "../../chat/state/types";
import { type FeaturesState, type FeaturesWork, FRESH_FEATURES, IDLE_FEATURES } from "../../features/state/types";
import { FRESH_PROBE, IDLE_PROBE, type ProbeState, type ProbeWork } from "../../probe/state/types";
import { FRESH_PRUNE, IDLE_PRUNE, type PruneState, type PruneWork } from "../../prune/state/types";

export const WORKSPACE_NAMES = ["explore", "chat", "probe", "prune"] as const;
export type WorkspaceName = (typeof WORKSPACE_NAMES)[number];

export type Level = 1 | 2 | 3;
export type Actor = "terminal" | "click" | "key" | "script" | "tour" | "touch" | "hand" | "agent";
export type Quantity = "heat" | "attention" | "mlp" | "stream";

/** Level 1 of a recording, which is always resident. */
export interface Loaded {
  info: Wire.RecordingInfo;
  /** [layer, part, pos]; the parts are block, attention, MLP and stream. */
  heat: Float32Array;
  predictions: Record<string, Wire.Candidate[]>;
}

export interface PageEdit {
  text: string;
  /** Null for one that came with a recording from elsewhere. */
  spec: Wire.EditSpec | null;
  /** For a mean or a sample: the edits that are sent in place of `spec`, which then says only where they apply. */
  replacements?: Wire.EditSpec[];
  /** Whether the run's tokens were generated under it. These come first. */
  own: boolean;
}

/** A prompt that was run or generated, or a branch of one, with the edits now laid over it. */
export interface Run {
  number: number;
  /** The recording as it was made; the same tokens under `edits`; and under no edit at all. */
  origin: string;
  shown: string;
  baseline: string | null;
  edits: PageEdit[];
  /** How many edits the server has for `origin`. */
  originEdits: number;
  /** How many more come before those: the edits of a pruning plan, which every rerun keeps. */
  planEdits: number;
  tokens: string[];
  model: string;
  /** For a branch: its parent's number, and how many tokens it kept. */
  parent: number | null;
  at: number | null;
}

export interface View {
  level: Level;
  layer: number;
  block: "attn" | "mlp" | null;
  /** The head that level 3 shows. */
  head: number;
  cut: number | null;
}

export interface Display {
  palette: PaletteName;
  contrast: number;
  thresholds: Record<Quantity, number>;
  dimSink: boolean;
  zScoredAttention: boolean;
}

/** What a tab keeps across reloads, and what `save` keeps across restarts. */
export interface Work {
  /** The name that it was last saved or opened under. */
  investigation: string | null;
  workspace: WorkspaceName;
  chat: ChatWork;
  probe: ProbeWork;
  prune: PruneWork;
  features: FeaturesWork;
  /** The image that the next prompt runs with. */
  attached: (Wire.UploadedImage & { name: string }) | null;
  runs: Run[];
  run: number | null;
  /** The run that the current one is compared with, or "unedited" for its own baseline. */
  compare: number | "unedited" | null;
  steps: Wire.Step[];
  readings: Wire.Reading[];
  log: { line: string; actor: Actor; ok: boolean; time: number }[];
  /** The position in focus. At or past the prompt's last token it is the playhead. */
  position: number;
  view: View;
  selection: Wire.Unit | null;
  highlights: Wire.Unit[];
  display: Display;
}

export type BatchSlot =
  | "difference"
  | "change"
  | "predictions"
  | "before"
  | "attention"
  | "mlp"
  | "neurons"
  | "sources"
  | "stream"
  | "pattern";
export type Details = Partial<Record<BatchSlot, Batch> & { inspection: Wire.Inspection & { recording: string } }>;

export interface State extends Work, ChatState, ProbeState, PruneState, FeaturesState {
  connection: "connecting" | "open" | "lost" | "refused" | "replay" | "none";
  /** The server's address or the replay's name; and why the connection failed, if it did. */
  sourceName: string;
  sourceProblem: string | null;
  omitted: string[];
  replays: { title: string; url: string }[];
  status: Wire.Status | null;
  models: Wire.ModelEntry[];
  investigations: string[];
  loaded: Loaded | null;
  /** The job under way, and how many tokens it may still add. */
  busy: { recording: string; label: string; maxTokens: number } | null;
  details: Details;
  detailProblems: Partial<Record<keyof Details, string>>;
  playing: boolean;
  speed: number;
  /** Raised whenever the camera should frame the view. */
  flights: number;
  notice: string | null;
  terminalOpen: boolean;
  helpOpen: boolean;
  tourStep: number | null;
}

export const FRESH_WORK: Work = {
  investigation: null,
  workspace: "explore",
  chat: FRESH_CHAT,
  probe: FRESH_PROBE,
  prune: FRESH_PRUNE,
  features: FRESH_FEATURES,
  attached: null,
  runs: [],
  run: null,
  compare: null,
  steps: [],
  readings: [],
  log: [],
  position: 0,
  view: { level: 1, layer: 0, block: null, head: 0, cut: null },
  selection: null,
  highlights: [],
  display: {
    palette: "viridis",
    contrast: 1,
    thresholds: { heat: 0, attention: 0.1, mlp: 0, stream: 0 },
    dimSink: true,
    zScoredAttention: false,
  },
};

export const store = createStore<State>(() => ({
  ...FRESH_WORK,
  ...IDLE_CHAT,
  ...IDLE_PROBE,
  ...IDLE_PRUNE,
  ...IDLE_FEATURES,
  connection: "connecting",
  sourceName: "",
  sourceProblem: null,
  omitted: [],
  replays: [],
  status: null,
  models: [],
  investigations: [],
  loaded: null,
  busy: null,
  details: {},
  detailProblems: {},
  playing: false,
  speed: 1,
  flights: 0,
  notice: null,
  terminalOpen: true,
  helpOpen: false,
  tourStep: null,
}));

export const { getState, setState } = store;

/** Resolves once `condition` holds. */
export function until(condition: (state: State) => boolean): Promise<void> {
  return new Promise((resolve) => {
    if (condition(getState())) return resolve();
    const stop = store.subscribe((state) => {
      if (!condition(state)) return;
      stop();
      resolve();
    });
  });
}
