/**
 * The one way in which the page fetches what it shows, on TanStack Query.
 *
 * Those who ask for the same key at the same time share one request. Nothing is cached beyond that, and nothing is
 * fetched on a timer: an answer goes into the page's state, and is asked for again when its key changes.
 */

import { CancelledError, hashKey, QueryClient, QueryObserver } from "@tanstack/query-core";

import { hasCode, isPassing, messageOf, Refusal } from "./source";

export type Answer<T> = { value: T; problem: null } | { value: null; problem: string };

export interface Query<T = unknown> {
  /** What is asked for, and then everything that the answer depends on. */
  key: readonly [string, ...unknown[]];
  /** One that reads `signal` is aborted when nobody waits for it any more. */
  fetch(context: { signal: AbortSignal }): Promise<T>;
  /** Puts the answer into the state. A lost connection is no answer. */
  show?(answer: Answer<T>): void;
  /** Whether a command may end before it has arrived. */
  background?: boolean;
}

/** By the name of their slot. */
export type Queries = Record<string, Query | null | undefined | false>;

/** For type inference alone. */
export const query = <T>(described: Query<T>): Query<T> => described;

export const keyOf = ({ key }: Pick<Query, "key">): string => hashKey(key);

const client = new QueryClient({
  defaultOptions: {
    queries: { staleTime: 0, gcTime: 0, retry: false, networkMode: "always", structuralSharing: false },
  },
});

type Observer<T> = QueryObserver<T, Error, T, T, Query["key"]>;

const observerOf = <T>({ key, fetch }: Query<T>): Observer<T> =>
  new QueryObserver(client, { queryKey: key, queryFn: fetch });

/** Starts the request, or joins it. `ended` is called after each answer has been shown. */
function observe<T>(observer: Observer<T>, { show }: Query<T>, ended: (value: T, error: Error | null) => void): void {
  observer.subscribe(({ isFetching, isPending, data, error: thrown }) => {
    if (isFetching || isPending) return;
    const error =
      thrown instanceof CancelledError ? new Refusal("The page moved to another source.", "Closed") : thrown;
    if (!error) show?.({ value: data as T, problem: null });
    else if (!isPassing(error) && !hasCode(error, "Superseded")) show?.({ value: null, problem: messageOf(error) });
    ended(data as T, error);
  });
}

/** Ask once, whether or not anything on show needs it. An abort rejects it with the code "Cancelled". */
export function fetchQuery<T>(asked: Query<T>, signal?: AbortSignal): Promise<T> {
  const observer = observerOf(asked);
  return new Promise<T>((resolve, reject) => {
    const abort = () => reject(new Refusal("That was cancelled.", "Cancelled"));
    if (signal?.aborted) return abort();
    signal?.addEventListener("abort", abort, { once: true });
    observe(observer, asked, (value, error) => (error ? reject(error) : resolve(value)));
  }).finally(() => observer.destroy());
}

/** Start over with whatever is being watched and has a name that begins like this, since the server's answer has changed. */
export const refresh = (prefix: string): void =>
  void client.resetQueries({ predicate: ({ queryKey }) => String(queryKey[0]).startsWith(prefix) });

/** Like `fetchQuery`, but it doesn't join a request that began before a change. */
export function refetch<T>(asked: Query<T>): Promise<T> {
  void client.resetQueries({ queryKey: asked.key, exact: true });
  return fetchQuery(asked);
}

export const retryFailed = (): void =>
  void client.invalidateQueries({ predicate: ({ state }) => state.status === "error" });

/** Another source may use the same keys. */
export function forgetQueries(): void {
  void client.cancelQueries({}, { revert: false });
  client.clear();
}

interface Slot {
  key: string;
  observer: Observer<unknown>;
  waiting: (() => void)[];
}

const inFlight = ({ observer }: Slot): boolean => observer.getCurrentResult().isFetching;
const wake = ({ waiting }: Slot): void => waiting.splice(0).forEach((resume) => resume());

/** An answer may lead to a further query, as a list does to a card. The bound is for keys that never rest. */
const MOST_ROUNDS = 4;

/** Named slots, each with one request in flight. When that ends a slot goes straight to its latest query, so scrubbing skips ahead. */
export class QuerySlots {
  private readonly slots = new Map<string, Slot>();
  private wanted: Queries = {};
  private due = 0;

  want(queries: Queries): void {
    this.wanted = queries;
    // Entering or leaving a slot may change the state, which calls this again.
    if (this.due++) return;
    try {
      for (let seen = 0; seen < this.due;) {
        seen = this.due;
        this.advance(this.wanted);
      }
    } finally {
      this.due = 0;
    }
  }

  /** Resolves when the slots whose names begin with `prefix` have their answers; without it, all but those in the background. */
  async settled(prefix?: string): Promise<void> {
    const counts = (name: string) => (prefix ? name.startsWith(prefix) : !(this.wanted[name] || null)?.background);
    for (let round = 0; round < MOST_ROUNDS; round++) {
      const busy = [...this.slots].filter(([name, slot]) => counts(name) && inFlight(slot));
      if (!busy.length) return;
      await Promise.all(busy.map(([, slot]) => new Promise<void>((resume) => slot.waiting.push(resume))));
    }
  }

  private advance(wanted: Queries): void {
    for (const [name, slot] of this.slots) {
      const next = wanted[name];
      if (next && (inFlight(slot) || keyOf(next) === slot.key)) continue;
      this.slots.delete(name);
      slot.observer.destroy();
      wake(slot);
    }
    for (const [name, next] of Object.entries(wanted)) {
      if (!next || this.slots.has(name)) continue;
      const slot = { key: keyOf(next), observer: observerOf(next), waiting: [] };
      this.slots.set(name, slot);
      observe(slot.observer, next, () => (wake(slot), this.want(this.wanted)));
    }
  }
}
