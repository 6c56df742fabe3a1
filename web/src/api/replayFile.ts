/** Reading and checking a replay: the JSON itself, or an HTML file with it inside. The format is in docs/formats.md. */

import * as z from "zod/mini";

import type { ModelInfo, RecordingInfo, Replay, ReplayArray, ReplayWhy } from "./messages.generated";
import { type Batch, Refusal } from "./source";

export const REPLAY_ELEMENT = "rikugan-replay";
export const MOST_REPLAY_BYTES = 500e6;
const FORMAT_VERSION = 2;

export interface OpenedReplay extends Omit<Replay, "arrays"> {
  arrays: Map<string, Batch>;
}

const count = z.int().check(z.minimum(0));
const word = z.object({ id: count, text: z.string(), prob: z.nullable(z.number()), weight: z.number() });
const reply = z.object({ recording: z.string(), label: z.string(), kind: z.string() });
const image = z.object({ name: z.string(), preview: z.string() });
const chat = z.object({
  turns: z.array(
    z
      .object({ user: z.string(), images: z.nullish(z.array(image)), chosen: count, replies: z.array(reply) })
      .check(z.refine((turn) => turn.chosen < turn.replies.length)),
  ),
  words: z.array(
    z.object({
      recording: z.string(),
      reply: z.string(),
      sections: z.optional(z.array(z.object({ kind: z.string(), text: z.string() }))),
      notice: z.nullable(z.string()),
      lens: z.object({
        id: z.string(),
        title: z.string(),
        origin: z.string(),
        layers: z.array(count),
        depths: z.array(z.number()),
      }),
      columns: z.array(
        z.object({
          position: count,
          token: z.string(),
          said: z.nullable(z.string()),
          text: z.string(),
          words: z.array(z.array(word)),
        }),
      ),
    }),
  ),
});
const part = z.object({ kind: z.string(), position: count });
const scored = z.array(z.object({ part, score: z.number() }));
const chances = z.array(z.object({ token: z.string(), prob: z.number() }));
const report = z.object({
  question: z.object({ position: count, target: z.string(), target_ids: z.array(count), likeliest: chances }),
  tokens: z.array(z.string()),
  token_shares: z.array(z.number()),
  heads: scored,
  neurons: scored,
  proof: z.nullable(z.object({ culprits: z.array(part), instead: chances })),
  diagram: z.nullable(
    z.object({
      nodes: z.array(z.object({ id: z.string(), part })),
      edges: z.array(z.object({ source: z.string(), target: z.string() })),
    }),
  ),
  sentences: z.array(z.string()),
  notices: z.array(z.object({ text: z.string() })),
});
const outline = z.object({
  whys: z.optional(z.array(z.object({ id: z.string(), recording: z.string(), drawn: z.boolean(), report }))),
  chat: z.nullish(chat),
  info: z.object({
    id: z.string(),
    tokens: z.array(z.string()),
    edits: z.array(z.string()),
    described_edits: z.optional(z.array(z.object({ text: z.string() }))),
    prompt_length: count,
    n_positions: count,
    n_frames: count,
    model: z.object({ id: z.string(), n_layers: count, layers: z.array(z.object({ n_heads: count, d_mlp: count })) }),
  }),
  predictions: z.record(z.string(), z.array(z.object({ token: z.string() }))),
  arrays: z.record(
    z.string(),
    z.object({
      header: z.object({ shape: z.array(count), start: count }),
      stored_as: z.enum(["float32", "float16"]),
      data: z.string(),
    }),
  ),
  connections: z.array(z.object({ position: count, unit: z.object({ layer: count }) })),
  omitted: z.array(z.string()),
});

export async function readReplay(text: string, name: string): Promise<OpenedReplay> {
  const damaged = (why: string) =>
    new Refusal(`${name} is damaged: ${why}. Copy it again, or export the replay again.`);
  const json = embedded(text.replace(/^\ufeff/, "").trimStart());
  if (json === null) {
    throw new Refusal(
      `${name} is not a replay. Open the HTML file of an exported replay. A .rikugan file needs a server: \`rikugan view FILE\`.`,
    );
  }
  let replay: Replay;
  try {
    replay = JSON.parse(json) as Replay;
  } catch {
    throw damaged("it is cut short or altered");
  }
  if (replay?.kind !== "replay")
    throw new Refusal(`${name} is JSON, but not a replay. Open the HTML file of an exported replay.`);
  if (replay.format_version > FORMAT_VERSION) {
    throw new Refusal(
      `${name} has format version ${replay.format_version}, and this page reads up to ${FORMAT_VERSION}. Upgrade Rikugan.`,
    );
  }
  const { info } = replay;
  if (!outline.safeParse(replay).success || !("heat" in replay.arrays)) throw damaged("parts of it are missing");
  if (info.tokens.length < info.n_positions || info.model.layers.length !== info.model.n_layers)
    throw damaged("its sizes disagree");
  const arrays = new Map<string, Batch>();
  for (const [key, array] of Object.entries(replay.arrays)) {
    const data = await decode(array).catch(() => null);
    if (data?.length !== array.header.shape.reduce((a, b) => a * b, 1))
      throw damaged(`the values of ${key} don't match their checksum`);
    arrays.set(key, { header: array.header, data });
  }
  const whys = (replay.whys ?? []).map((why) => withOutput(why, info.model)); // version 1 has no whys
  return { ...replay, info: withTraits(info), arrays, whys };
}

/** An early replay names only its model's task, which was one of three. */
function traitsOf({ traits, task }: ModelInfo): ModelInfo["traits"] {
  const writes = task !== "classify";
  return (
    traits ?? {
      noun: writes ? "a language model" : "an image classifier",
      output: writes ? "next_token" : "class",
      reads_text: writes,
      reads_images: task === "classify" || task === "vision-language",
      causal: writes,
      generates: writes,
      pooled: !writes,
      gives_words: writes,
    }
  );
}

function withTraits(info: RecordingInfo): RecordingInfo {
  const model = { ...info.model, traits: traitsOf(info.model), n_streams: info.model.n_streams ?? 1 };
  return {
    ...info,
    model,
    source_length: info.source_length ?? 0,
    answer_position: info.answer_position ?? (model.traits.pooled ? 0 : info.n_positions - 1),
  };
}

function withOutput(why: ReplayWhy, model: ModelInfo): ReplayWhy {
  const question = { ...why.report.question, output: traitsOf(model).output };
  return { ...why, report: { ...why.report, question } };
}

/** Found by text, so that no part of someone else's HTML is ever parsed, let alone run. */
function embedded(text: string): string | null {
  if (!text.startsWith("<")) return /^[{[]/.test(text) ? text : null;
  const opening = new RegExp(`<script [^>]*id="${REPLAY_ELEMENT}"[^>]*>`).exec(text);
  if (!opening) return text.includes('name="generator" content="Rikugan"') ? "" : null;
  const start = opening.index + opening[0].length;
  return text.slice(start, Math.max(start, text.indexOf("</script>", start)));
}

async function decode({ data, stored_as }: ReplayArray): Promise<Float32Array> {
  const binary = atob(data);
  const packed = new Uint8Array(binary.length);
  for (let index = 0; index < binary.length; index++) packed[index] = binary.charCodeAt(index);
  const bytes = await new Response(
    new Blob([packed]).stream().pipeThrough(new DecompressionStream("deflate")),
  ).arrayBuffer();
  return stored_as === "float32" ? new Float32Array(bytes) : Float32Array.from(new Uint16Array(bytes), fromHalf);
}

export function fromHalf(bits: number): number {
  const [exponent, fraction] = [(bits >> 10) & 31, (bits & 1023) / 1024];
  const size =
    exponent === 31
      ? fraction
        ? NaN
        : Infinity
      : exponent
        ? (1 + fraction) * 2 ** (exponent - 15)
        : fraction * 2 ** -14;
  return bits & 0x8000 ? -size : size;
}
