/** A tab's work as JSON, for reloads and for saved investigations. What comes back is checked before it is used. */

import * as z from "zod/mini";

import { PALETTE_NAMES } from "../../charts/palettes";
import { sectionSchema } from "../../chat/state/reasoning";
import { FRESH_CHAT, LENS_IDS } from "../../chat/state/types";
import { featuresSchema } from "../../features/state/saved";
import { probeSchema } from "../../probe/state/saved";
import { FRESH_PROBE } from "../../probe/state/types";
import { pruneSchema } from "../../prune/state/saved";
import { FRESH_PRUNE } from "../../prune/state/types";
import { FRESH_WORK, type State, type Work, WORKSPACE_NAMES } from "./store";

const index = z.int().check(z.minimum(0));
const id = z.string().check(z.regex(/^[\w-]{1,40}$/));
const unit = z.object({ kind: z.enum(["layer", "head", "neuron", "expert", "edge"]), layer: index, index, key: index });
const spec = z.looseObject({ site: z.string(), op: z.string() });
const amount = z.number().check(z.minimum(0));

export const viewSchema = z.object({
  level: z.literal([1, 2, 3]),
  layer: index,
  block: z.nullable(z.enum(["attn", "mlp"])),
  head: index,
  cut: z.nullable(index),
});

export const displaySchema = z.object({
  palette: z.enum(PALETTE_NAMES),
  contrast: z.number().check(z.minimum(0.1), z.maximum(10)),
  thresholds: z.object({ heat: amount, attention: amount, mlp: amount, stream: amount }),
  dimSink: z.boolean(),
  zScoredAttention: z.boolean(),
});

const turnsSchema = z.array(
  z
    .object({
      user: z.string(),
      chosen: index,
      replies: z.array(
        z.object({
          recording: id,
          kind: z.enum(["original", "changed", "control"]),
          label: z.string(),
          parent: z.nullable(id),
          position: z.nullable(index),
          model: z.string(),
          text: z.string(),
          sections: z._default(z.array(sectionSchema), []),
          ending: z.nullable(z.string()),
          notice: z.nullable(z.string()),
        }),
      ),
    })
    .check(z.refine((turn) => turn.chosen < turn.replies.length)),
);

const chatSchema = z.object({
  turns: turnsSchema,
  earlier: z.array(turnsSchema),
  shown: z.nullable(id),
  position: index,
  lenses: z.array(z.enum(LENS_IDS)),
  word: z.nullable(z.object({ id: index, text: z.string() })),
  view: z.enum(["cloud", "trace"]),
  damping: z.boolean(),
  calligram: z.boolean(),
  hold: z.boolean(),
  withheld: z.array(id),
  sampling: z.object({ max_tokens: index, temperature: amount, seed: index }),
  thinking: z._default(z.string(), FRESH_CHAT.thinking),
  draft: z.string(),
});

const workSchema = z.object({
  investigation: z.nullable(z.string()),
  // Work that was saved before there were workspaces has none of these.
  workspace: z._default(z.enum(WORKSPACE_NAMES), "explore"),
  chat: z._default(chatSchema, FRESH_CHAT),
  probe: z._default(probeSchema, FRESH_PROBE),
  prune: z._default(pruneSchema, FRESH_PRUNE),
  features: featuresSchema,
  attached: z._default(
    z.nullable(z.object({ id, width: index, height: index, preview: z.string(), name: z.string() })),
    null,
  ),
  runs: z.array(
    z.object({
      number: index,
      origin: id,
      shown: id,
      baseline: z.nullable(id),
      edits: z.array(
        z.object({
          text: z.string(),
          spec: z.nullable(spec),
          replacements: z.optional(z.array(spec)),
          own: z.boolean(),
        }),
      ),
      originEdits: index,
      planEdits: z._default(index, 0),
      tokens: z.array(z.string()),
      model: z.string(),
      parent: z.nullable(index),
      at: z.nullable(index),
    }),
  ),
  run: z.nullable(index),
  compare: z.nullable(z.union([index, z.literal("unedited")])),
  steps: z.array(z.looseObject({ model: z.string(), job: z.looseObject({ id }) })),
  readings: z.array(z.object({ recording: id, unit, position: index })),
  log: z.array(z.looseObject({ line: z.string() })),
  position: index,
  view: viewSchema,
  selection: z.nullable(unit),
  highlights: z.array(unit),
  display: displaySchema,
});

export const workOf = (state: State): Work =>
  Object.fromEntries(Object.keys(FRESH_WORK).map((key) => [key, state[key as keyof Work]])) as unknown as Work;

export function parseWork(data: unknown): Work | null {
  const parsed = workSchema.safeParse(data);
  const ordered = parsed.data?.runs.every((run) => run.parent === null || run.parent < run.number);
  return ordered ? (parsed.data as unknown as Work) : null;
}

/** Browser storage, which a sandboxed frame or a full quota may refuse. The page works without it. */
export function storage(kind: "sessionStorage" | "localStorage", key: string) {
  return {
    read(): unknown {
      try {
        return JSON.parse(globalThis[kind].getItem(`rikugan.${key}`) ?? "null");
      } catch {
        return null;
      }
    },
    write(value: unknown): void {
      try {
        globalThis[kind].setItem(`rikugan.${key}`, JSON.stringify(value));
      } catch {
        // nothing is kept across this reload
      }
    },
  };
}
