/** Prune's state. Each model has a bench, which is nothing but the replay of its log. */

import type { CorpusEntry, Exported, PlanSpec, Prunable, Prune, PruneResult } from "../../api/messages.generated";

export const INPUTS = ["mouse", "touch", "keyboard", "hand", "terminal", "script", "agent"] as const;
export type Input = (typeof INPUTS)[number];
export const POINTERS: readonly Input[] = ["mouse", "touch", "hand"];
export type Who = "person" | "script" | "agent";

export const SCORES = ["block_influence", "angular_distance", "damage"] as const;
export type ScoreKind = (typeof SCORES)[number];

export interface Plan {
  /** Ascending. */
  readonly drop: readonly number[];
  readonly heal: boolean;
}

/** The first `windows` are measured. Search and healing read those after them, so what is measured is held out. */
export interface Corpus {
  readonly source: string;
  readonly name: string;
  readonly window: number;
  readonly windows: number;
  readonly healWindows: number;
}

/** Layers that could go as well as the plan's. Only accepting it changes the plan. */
export interface Proposal {
  readonly layers: readonly number[];
  readonly reason: string;
  readonly by: Who;
}

/** All that an agent may do. */
export type AgentAction =
  | { type: "propose"; layers: readonly number[]; reason: string }
  | { type: "dismiss" }
  | { type: "open_export" }
  | { type: "close_export" };

export const AGENT_ACTIONS: readonly AgentAction["type"][] = ["propose", "dismiss", "open_export", "close_export"];

export type Action =
  | AgentAction
  | { type: "select"; layer: number | null }
  | { type: "hold" | "restore"; layer: number }
  | { type: "drop" | "cancel" | "accept" | "reset" | "undo" | "redo" }
  | { type: "heal"; on: boolean }
  | { type: "corpus"; corpus: Corpus }
  | { type: "exported"; folder: string };

export interface Stamp {
  readonly actor: Who;
  readonly input: Input;
  readonly time: number;
}

export interface Entry extends Stamp {
  readonly action: Action;
  /** What it did, in words. */
  readonly text: string;
  /** Whether it changed the plan. */
  readonly commits: boolean;
}

export interface Subject {
  readonly id: string;
  readonly fingerprint: string;
  readonly layers: number;
  /** Those that can't be removed. */
  readonly fixed: readonly number[];
  /** The corpus that the bench began with. */
  readonly corpus: Corpus;
}

export interface Bench {
  readonly subject: Subject;
  readonly plan: Plan;
  readonly past: readonly Plan[];
  readonly future: readonly Plan[];
  readonly selected: number | null;
  readonly held: { readonly layer: number; readonly input: Input } | null;
  readonly proposal: Proposal | null;
  readonly exportOpen: boolean;
  readonly corpus: Corpus;
  readonly log: readonly Entry[];
}

/** A plan that Explore and Chat run in place of the whole model. */
export interface Preview {
  fingerprint: string;
  plan: PlanSpec;
}

/** The server goes on writing when the tab leaves, so this is kept, and its outcome is asked for by `id`. */
export interface Export {
  id: string;
  fingerprint: string;
  plan: PlanSpec;
  folder: string;
  input: Input;
  /** Null while it is under way. */
  outcome: { state: "written"; exported: Exported } | { state: "stopped" } | Failure | null;
}

export interface PruneWork {
  /** By the model's fingerprint. */
  benches: Record<string, Bench>;
  score: ScoreKind;
  /** The keys of slow findings that were asked for. They are asked for again after a reload. */
  requested: string[];
  /** The key of the damage scan that was stopped, so that it doesn't start again by itself. */
  damageStopped: string | null;
  /** The search under way, and the input that asked for it. */
  search: { key: string; count: number; input: Input } | null;
  preview: Preview | null;
  lastExport: Export | null;
}

export type Question = Omit<Prune, "type" | "id" | "request">;

export interface Progress {
  state: "running";
  done: number;
  total: number | null;
  detail: string;
}

export interface Failure {
  state: "failed";
  problem: string;
}

/** `text` says which tokens were read, so that two results with the same one must have the same digest. */
export type Finding = Progress | { state: "done"; result: PruneResult; text: string } | Failure;

export interface PruneState {
  /** What the server says of the model with this fingerprint. */
  prunable: (Prunable & { fingerprint: string }) | null;
  /** Why the server couldn't say. */
  benchProblem: string | null;
  corpora: CorpusEntry[];
  /** By `keyOf` their question, which names the model, the corpus and the plan. */
  findings: Record<string, Finding>;
  exportProgress: Progress | null;
}

export const FRESH_PRUNE: PruneWork = {
  benches: {},
  score: "block_influence",
  requested: [],
  damageStopped: null,
  search: null,
  preview: null,
  lastExport: null,
};
export const IDLE_PRUNE: PruneState = {
  prunable: null,
  benchProblem: null,
  corpora: [],
  findings: {},
  exportProgress: null,
};
