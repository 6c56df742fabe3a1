/** The check on Prune's work as it comes back from storage. Only a bench's log is read; the rest is its replay. */

import * as z from "zod/mini";

import type { PlanSpec } from "../../api/messages.generated";
import { reduce, replay } from "./reducer";
import { type Bench, INPUTS, POINTERS, SCORES } from "./types";

const index = z.int().check(z.minimum(0));
const corpus = z.object({ source: z.string(), name: z.string(), window: index, windows: index, healWindows: index });

const action = z.union([
  z.object({ type: z.literal("propose"), layers: z.array(index), reason: z.string() }),
  z.object({ type: z.literal("select"), layer: z.nullable(index) }),
  z.object({ type: z.enum(["hold", "restore"]), layer: index }),
  z.object({ type: z.enum(["drop", "cancel", "accept", "reset", "undo", "redo"]) }),
  z.object({ type: z.literal("dismiss") }),
  z.object({ type: z.literal("open_export") }),
  z.object({ type: z.literal("close_export") }),
  z.object({ type: z.literal("heal"), on: z.boolean() }),
  z.object({ type: z.literal("corpus"), corpus }),
  z.object({ type: z.literal("exported"), folder: z.string() }),
]);

const bench = z.object({
  subject: z.object({
    id: z.string(),
    fingerprint: z.string(),
    layers: index.check(z.maximum(10_000)),
    fixed: z.array(index),
    corpus,
  }),
  log: z.array(
    z.object({ action, actor: z.enum(["person", "script", "agent"]), input: z.enum(INPUTS), time: z.number() }),
  ),
});

/** No button is down and no hand is seen after a reload, so a layer that one was carrying goes back. */
function released(bench: Bench): Bench {
  const hold = bench.log.findLast(({ action }) => action.type === "hold");
  return hold && POINTERS.includes(hold.input)
    ? reduce(bench, { type: "cancel" }, { ...hold, time: Date.now() })
    : bench;
}

/** A log that the reducer refuses is no bench. */
function replayed(saved: Record<string, z.infer<typeof bench>>): Record<string, Bench> {
  const entries = Object.values(saved).flatMap(({ subject, log }) => {
    try {
      return [[subject.fingerprint, released(replay(subject, log))] as const];
    } catch {
      return [];
    }
  });
  return Object.fromEntries(entries);
}

const text = z.object({ source: z.string(), window: index, windows: index, skip: index });
const planSchema: z.ZodMiniType<PlanSpec> = z.object({ drop: z.array(index), heal: z.nullable(text) });

const lastExport = z.object({
  id: z.string().check(z.regex(/^[\w-]{1,40}$/)),
  fingerprint: z.string(),
  plan: planSchema,
  folder: z.string(),
  input: z.enum(INPUTS),
  outcome: z.nullable(
    z.union([
      z.object({
        state: z.literal("written"),
        exported: z.object({ folder: z.string(), files: z.array(z.string()), size_bytes: index }),
      }),
      z.object({ state: z.literal("stopped") }),
      z.object({ state: z.literal("failed"), problem: z.string() }),
    ]),
  ),
});

export const pruneSchema = z.object({
  benches: z.pipe(z.record(z.string(), bench), z.transform(replayed)),
  score: z.enum(SCORES),
  requested: z.array(z.string()),
  damageStopped: z._default(z.nullable(z.string()), null),
  search: z.nullable(z.object({ key: z.string(), count: index, input: z.enum(INPUTS) })),
  preview: z.nullable(z.object({ fingerprint: z.string(), plan: planSchema })),
  lastExport: z._default(z.nullable(lastExport), null),
});
