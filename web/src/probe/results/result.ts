/** A method's result: tensors with named axes, and the part of its metadata that the page reads. */

import * as z from "zod/mini";

import type { ResultData, TensorData } from "../../api/messages.generated";

export interface Tensor {
  axes: string[];
  shape: number[];
  data: Float32Array;
}

const numbers = z.array(z.number());
const texts = z.array(z.string());
const maybe = <T extends z.ZodMiniType>(schema: T) => z.catch(z.nullable(schema), null);
const listOf = <T extends z.ZodMiniType>(schema: T) => z.catch(z.array(schema), []);

const imageSchema = z.object({
  positions: numbers,
  boxes: z.array(numbers),
  tiles: numbers,
  size: numbers,
  preview: z.string(),
  sinks: listOf(z.number()),
});
/** What differs from one example to the next. */
const ownSchema = z.object({
  tokens: listOf(z.string()),
  sinks: listOf(z.number()),
  image: maybe(imageSchema),
  target: maybe(z.string()),
});

const factsSchema = z.object({
  ...ownSchema.shape,
  examples: listOf(ownSchema),
  method: z.catch(z.string(), ""),
  quantity: maybe(z.string()),
  metric: maybe(z.union([z.string(), texts])),
  direction: maybe(z.enum(["denoise", "noise"])),
  site: maybe(z.string()),
  receivers: listOf(z.string()),
  estimated: z.catch(z.boolean(), false),
  notices: listOf(z.string()),
  missing: z.catch(z.record(z.string(), z.string()), {}),
  /** By axis and example, where the examples have tokens of their own. */
  example_labels: z.catch(z.record(z.string(), z.array(texts)), {}),
  /** By example and span column, its last position. */
  span_ends: listOf(z.array(z.nullable(z.number()))),
  n_finished: maybe(z.number()),
  token_ids: listOf(numbers),
  source_ids: listOf(numbers),
  alignment: listOf(z.array(numbers)),
  vocabulary: z.catch(z.record(z.string(), z.string()), {}),
  boxes: listOf(numbers),
  region_positions: listOf(numbers),
  answer: maybe(z.string()),
  answer_without_image: maybe(z.string()),
  nodes: listOf(
    z.object({ name: z.string(), kind: z.string(), layer: z.nullable(z.number()), head: z.nullable(z.number()) }),
  ),
  inputs: listOf(z.object({ name: z.string(), kind: z.string(), nodes: numbers })),
  n_edges: maybe(z.number()),
  held_out: maybe(z.boolean()),
  n_chosen_on: maybe(z.number()),
  n_tested_on: maybe(z.number()),
});

export type Facts = z.infer<typeof factsSchema>;
export type Layout = z.infer<typeof imageSchema>;

export interface Result extends Omit<ResultData, "tensors" | "metadata"> {
  tensors: Record<string, Tensor>;
  facts: Facts;
}

function tensorOf({ axes, shape, data }: TensorData): Tensor {
  const text = atob(data);
  const raw = new Uint8Array(text.length);
  for (let at = 0; at < text.length; at++) raw[at] = text.charCodeAt(at);
  return { axes, shape, data: new Float32Array(raw.buffer) };
}

export function decode({ tensors, metadata, ...rest }: ResultData): Result {
  const named = Object.entries(tensors).map(([name, tensor]): [string, Tensor] => [name, tensorOf(tensor)]);
  return { ...rest, tensors: Object.fromEntries(named), facts: factsSchema.parse(metadata) };
}

export const product = (sizes: number[]): number => sizes.reduce((total, size) => total * size, 1);

/** Without one axis: `reduce` gets the values along it. A tensor that lacks the axis is left as it is. */
function along(tensor: Tensor, axis: string, reduce: (valueAt: (at: number) => number, size: number) => number) {
  const place = tensor.axes.indexOf(axis);
  if (place < 0) return tensor;
  const [size, inner] = [tensor.shape[place] ?? 0, product(tensor.shape.slice(place + 1))];
  const shape = tensor.shape.toSpliced(place, 1);
  const data = new Float32Array(product(shape)).map((_, cell) => {
    const first = Math.floor(cell / inner) * size * inner + (cell % inner);
    return reduce((at) => tensor.data[first + at * inner] ?? NaN, size);
  });
  return { axes: tensor.axes.toSpliced(place, 1), shape, data };
}

export const pick = (tensor: Tensor, axis: string, index: number): Tensor =>
  along(tensor, axis, (valueAt, size) => (index < size ? valueAt(index) : NaN));

/** Over the entries that have a value. */
export const meanOver = (tensor: Tensor, axis: string): Tensor =>
  along(tensor, axis, (valueAt, size) => {
    let [sum, count] = [0, 0];
    for (let at = 0; at < size; at++) if (!Number.isNaN(valueAt(at))) [sum, count] = [sum + valueAt(at), count + 1];
    return sum / count;
  });

export const valuesOf = (result: Result, name: string): Float32Array =>
  result.tensors[name]?.data ?? new Float32Array();

export const examplesIn = ({ labels }: Result): number => labels.example?.length ?? 1;

export const factsOf = ({ facts }: Result, example: number | null): Facts["examples"][number] =>
  facts.examples[example ?? 0] ?? facts;

export type Kind = "sweep" | "circuit" | "lens" | "answers" | "reading";

export function kindOf({ tensors, facts, omitted }: Result): Kind {
  if (facts.method.startsWith("circuit.")) return "circuit";
  if (facts.method.startsWith("lens.")) return "lens";
  if (tensors.logprob_without_image) return "answers";
  return tensors.mean_effect || omitted.includes("mean_effect") ? "sweep" : "reading";
}
