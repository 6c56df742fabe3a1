/** The check on Probe's work as it comes back from storage. */

import * as z from "zod/mini";

const index = z.int().check(z.minimum(0));
const message = z.object({
  role: z.string(),
  content: z.nullish(z.union([z.string(), z.array(z.object({ type: z.literal("text"), text: z.string() }))])),
  reasoning_content: z.nullish(z.string()),
  tool_calls: z.nullish(z.array(z.record(z.string(), z.unknown()))),
  name: z.nullish(z.string()),
  tool_call_id: z.nullish(z.string()),
});
const prompt = z.union([z.string(), z.array(index), z.array(message)]);
const answer = z.nullish(z.union([z.string(), z.array(z.string())]));
const pair = z.object({
  clean: prompt,
  corrupt: z.nullish(prompt),
  answer,
  wrong: answer,
});
const pairs = z.array(pair).check(z.minLength(1));
const options = z.record(z.string(), z.union([z.boolean(), z.number(), z.string(), z.array(z.number())]));

const entry = z.object({
  number: index,
  title: z.string(),
  settings: z.string(),
  model: z.string(),
  revision: z.nullable(z.string()),
  dtype: z.string(),
  request: z.looseObject({
    id: z.string().check(z.regex(/^[\w-]{1,40}$/)),
    method: z.string(),
    options: z.optional(options),
  }),
  set: index,
  parent: z.nullable(index),
  ending: z.nullable(z.enum(["done", "cancelled"])),
  look: z.object({
    quantity: z.nullable(z.string()),
    example: z.nullable(index),
    cell: z.nullable(z.record(z.string(), z.number())),
    size: z.nullable(index),
    picked: z.nullable(z.string()),
  }),
});

export const probeSchema = z.object({
  pairs: z.object({ text: pairs, "vision-language": pairs, classify: pairs }),
  pair: index,
  method: z.object({ text: z.string(), "vision-language": z.string(), classify: z.string() }),
  options: z.record(z.string(), options),
  sets: z.array(z.array(pair)),
  entries: z.array(entry),
  shown: z.nullable(index),
});
