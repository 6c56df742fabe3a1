/** The one client of the server's jobs. A job goes on when the connection drops, and this picks it up again. */

import type { Cancel, FollowJob, JobStatus, StartJob } from "./messages.generated";
import { refusalOf } from "./remedies";
import { hasCode } from "./source";

export type JobRequest = StartJob["job"] & { id: string };
export type Listener = (status: JobStatus) => void;
/** Sends a message, reports each `JobStatus` that answers it, and resolves with the last answer. */
type Ask = <T>(message: StartJob | FollowJob | Cancel, onStatus?: Listener) => Promise<T>;

const RECONNECT_MS = 20_000;

export const newId = (): string =>
  [...crypto.getRandomValues(new Uint8Array(6))].map((byte) => byte.toString(16).padStart(2, "0")).join("");

export const underWay = (status: JobStatus | null | undefined): boolean =>
  status?.state === "queued" || status?.state === "running";

/** The server stopped before the job had ended, or has never heard of it. */
export const isLost = (error: unknown): boolean => hasCode(error, "Interrupted") || hasCode(error, "NotFoundError");

/** `start` and `follow` resolve when the job is complete or cancelled, and reject if it is refused or fails. */
export class JobClient {
  /** Resolves when the server has the latest `cancel`, and rejects if it can't be reached. */
  lastCancel: Promise<unknown> = Promise.resolve();
  private readonly followed = new Set<string>();
  private readonly waiting = new Set<() => void>();

  constructor(private readonly ask: Ask) {}

  start(job: JobRequest, listener?: Listener): Promise<JobStatus> {
    return this.listen(job.id, { type: "start", job }, listener);
  }

  follow(id: string, listener?: Listener): Promise<JobStatus> {
    return this.listen(id, { type: "follow_job", id }, listener);
  }

  /** Follow a job that this tab started before a reload. If it was lost, start it again, which resumes its checkpoint. */
  rejoin(job: JobRequest, listener?: Listener): Promise<JobStatus> {
    return this.follow(job.id, listener).catch((error: unknown) => {
      if (!isLost(error)) throw error;
      return this.start(job, listener);
    });
  }

  /** For a job that the server's status shows. It resolves as soon as the server has taken it. */
  launch(job: JobRequest): Promise<unknown> {
    return new Promise((taken, refused) => void this.start(job, taken).catch(refused));
  }

  isFollowing(id: string): boolean {
    return this.followed.has(id);
  }

  /** One job, or with null all of the server's. Whoever follows it hears how it ends, so this never rejects. */
  async cancel(id: string | null): Promise<void> {
    this.lastCancel = this.ask({ type: "cancel", recording: id });
    await this.lastCancel.catch(() => undefined);
  }

  /** Await `first`. Whenever the connection drops after the server has `taken` the job, go on with `again`. */
  async acrossConnections<T>(first: () => Promise<T>, again: () => Promise<T>, taken: () => boolean): Promise<T> {
    try {
      return await first();
    } catch (error) {
      if (!hasCode(error, "Disconnected") || !taken() || !(await this.reconnection())) throw error;
      return this.acrossConnections(again, again, taken);
    }
  }

  /** To be called when the connection is open again. */
  reconnected(): void {
    for (const wake of this.waiting) wake();
    this.waiting.clear();
    this.lastCancel = Promise.resolve();
  }

  private reconnection(): Promise<boolean> {
    return new Promise((resolve) => {
      this.waiting.add(() => resolve(true));
      setTimeout(() => resolve(false), RECONNECT_MS);
    });
  }

  private async listen(id: string, message: StartJob | FollowJob, listener?: Listener): Promise<JobStatus> {
    let taken = false;
    const hear = (status: JobStatus) => {
      taken = true;
      if (status.state !== "failed") listener?.(status);
    };
    this.followed.add(id);
    const last = await this.acrossConnections<JobStatus>(
      () => this.ask(message, hear),
      () => this.ask({ type: "follow_job", id }, hear),
      () => taken,
    ).finally(() => this.followed.delete(id));
    if (last.state === "failed") throw refusalOf(last.error ?? "The job failed.", last.error_code, last.remedy);
    return last;
  }
}
