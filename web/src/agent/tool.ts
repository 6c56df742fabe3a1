/** What every tool shares. The browser checks no input and hides thrown errors, so we check, and errors are values. */

import * as z from "zod/mini";
import english from "zod/v4/locales/en.js";

import { messageOf, Refusal } from "../api/source";
import { openBench } from "../prune/state/acting";
import type { Bench } from "../prune/state/types";
import type { ToolListing } from "./context";

export type When = "always" | "selected" | "held";
export type Outcome = { ok: true } | { ok: false; error: { code: string; message: string } };

export interface Call {
  bench: Bench;
  signal: AbortSignal;
}

interface Definition<Shape extends z.core.$ZodShape> {
  name: string;
  title: string;
  description: string;
  when: When;
  /** Whether it changes what the page shows. */
  stages?: boolean;
  input: Shape;
  run(input: z.infer<z.ZodMiniObject<Shape, z.core.$strict>>, call: Call): Promise<object>;
}

export interface Tool {
  listing: ToolListing;
  when: When;
  /** It never rejects, and answers as soon as `signal` aborts. */
  call(input: unknown, signal: AbortSignal): Promise<Outcome>;
}

const MOST_MESSAGE = 600;

function checked<T>(schema: z.ZodMiniType<T>, keys: string[], input: unknown): T {
  const parsed = schema.safeParse(input === undefined ? {} : input, { error: english().localeError });
  if (parsed.success) return parsed.data;
  const faults = parsed.error.issues.map(({ path, message }) => (path.length ? `${path.join(".")}: ` : "") + message);
  const takes = keys.length ? `only ${keys.join(", ")}` : "no arguments";
  throw new Refusal(`${faults.join("; ").slice(0, MOST_MESSAGE)}. This tool takes ${takes}.`, "InvalidInput");
}

const cancellation = ({ reason }: AbortSignal): Refusal =>
  reason instanceof Refusal ? reason : new Refusal("The caller cancelled the call.", "Cancelled");

function unlessAborted<T>(work: Promise<T>, signal: AbortSignal): Promise<T> {
  return new Promise((resolve, reject) => {
    const abort = () => reject(cancellation(signal));
    signal.addEventListener("abort", abort);
    void work.then(resolve, reject).finally(() => signal.removeEventListener("abort", abort));
  });
}

export function defineTool<Shape extends z.core.$ZodShape>(definition: Definition<Shape>): Tool {
  const { name, title, description, when, stages = false } = definition;
  const schema = z.strictObject(definition.input);
  const run = async (raw: unknown, signal: AbortSignal) => {
    const input = checked(schema, Object.keys(definition.input), raw);
    const bench = await openBench();
    signal.throwIfAborted();
    return definition.run(input, { bench, signal });
  };
  // Every result may quote the name of a model, a corpus or a folder, which a stranger may have chosen.
  const annotations = { readOnlyHint: !stages, untrustedContentHint: true, consequentialHint: false };
  return {
    when,
    listing: { name, title, description, annotations, inputSchema: z.toJSONSchema(schema, { io: "input" }) },
    async call(input, signal) {
      try {
        return { ok: true, ...(await unlessAborted(run(input, signal), signal)) };
      } catch (thrown) {
        const error = signal.aborted ? cancellation(signal) : thrown;
        return {
          ok: false,
          error: { code: error instanceof Refusal ? error.code : "Failed", message: messageOf(error) },
        };
      }
    },
  };
}
