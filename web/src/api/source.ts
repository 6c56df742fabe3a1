/** The one interface through which the page reads recordings, whether a model is there or not. */

import type { BatchHeader, Inspection, Unit, ViewQuery } from "./messages.generated";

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

export interface DataSource {
  view(request: ViewRequest): Promise<Batch>;
  inspect(recording: string, unit: Unit, position: number): Promise<Inspection>;
  /** A recording's level 1 batches, until its generation ends. */
  follow(recording: string, onBatch: (batch: Batch) => void): Promise<void>;
  close(): void;
}

/** A failure with a message for the user. `code` is the server's name for it, or one of the page's. */
export class Refusal extends Error {
  constructor(
    message: string,
    readonly code = "Refused",
  ) {
    super(message);
  }
}

export const messageOf = (error: unknown): string => (error instanceof Error ? error.message : String(error));
export const hasCode = (error: unknown, code: string): boolean => error instanceof Refusal && error.code === code;

/** The connection dropped, or the page moved on: no fault of what was asked. */
export const isPassing = (error: unknown): boolean => hasCode(error, "Disconnected") || hasCode(error, "Closed");
