/** The one interface through which the page reads recordings, whether a model is there or not. */

import type {
  AskWhy,
  BatchHeader,
  Inspection,
  PartReading,
  RemedyInfo,
  ReplayWhy,
  Unit,
  ViewQuery,
  WhyReport,
} from "./messages.generated";

export interface Batch {
  header: BatchHeader;
  data: Float32Array;
  /** What was asked for. A picture is drawn from this, never from a view that has moved on since. */
  query?: ViewRequest;
}

export interface ViewRequest extends ViewQuery {
  recording: string;
  against?: string | null;
  slot?: string;
}

/** How far a why has come. Its scores can be viewed as soon as it has a report. */
export interface WhyNews {
  id: string;
  report: WhyReport | null;
  state: "queued" | "running" | "complete" | "cancelled";
  /** What is being worked out now. */
  detail: string;
}

export type WhyListener = (news: WhyNews) => void;

export interface DataSource {
  /** The only whys that a replay can give. Null for a server, which can be asked about any token. */
  readonly heldWhys: readonly ReplayWhy[] | null;
  view(request: ViewRequest): Promise<Batch>;
  inspect(recording: string, unit: Unit, position: number): Promise<Inspection>;
  /** The words that a head, neuron or expert writes. Null for other units, and where a replay lacks them. */
  reading(recording: string, unit: Unit, position: number): Promise<PartReading | null>;
  /** A recording's level 1 batches, until its generation ends. */
  follow(recording: string, onBatch: (batch: Batch) => void): Promise<void>;
  /** Resolves when it is complete, or with the stages that it has when `signal` cancels it. */
  why(ask: AskWhy, onNews?: WhyListener, signal?: AbortSignal): Promise<WhyNews>;
  /** The same for one that was asked earlier, which needs no model once it has ended. */
  followWhy(id: string, onNews?: WhyListener): Promise<WhyNews>;
  close(): void;
}

/** A command that mends a refusal's cause. The page shows it as a button, and the terminal as a line to type. */
export interface Offer {
  label: string;
  line: string;
}

/** A failure with a message for the user. `code` is the server's name for it, or one of the page's. */
export class Refusal extends Error {
  constructor(
    message: string,
    readonly code = "Refused",
    readonly offer: Offer | null = null,
    /** The server's advice as data, for one that only the caller can turn into a command. */
    readonly remedy: RemedyInfo | null = null,
  ) {
    super(message);
  }
}

export const offering = (message: string, label: string, line: string): Refusal =>
  new Refusal(message, "Refused", { label, line });

export const messageOf = (error: unknown): string => (error instanceof Error ? error.message : String(error));
export const hasCode = (error: unknown, code: string): boolean => error instanceof Refusal && error.code === code;

/** The connection dropped, or the page moved on: no fault of what was asked. */
export const isPassing = (error: unknown): boolean => hasCode(error, "Disconnected") || hasCode(error, "Closed");
