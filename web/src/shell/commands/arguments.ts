/** Reading a command's arguments. Whatever is out of range is refused with the range; nothing is clamped. */

import type { ModelInfo, Unit } from "../../api/messages.generated";
import { Refusal } from "../../api/source";
import { mlpUnit } from "../../charts/text";
import { noModel, NOTHING_OPEN } from "../state/sources";
import { getState, type Loaded } from "../state/store";
import { didYouMean, type Word } from "./parser";

export type Flags = Record<string, "value" | "switch">;

/** Completion for a command whose first word is one of these. */
export const atFirst = (words: readonly string[]) => (typed: string[]) => (typed.length ? [] : words);

export class Arguments {
  private readonly words: Word[] = [];
  private readonly flags = new Map<string, string>();

  constructor(
    words: Word[],
    known: Flags,
    private readonly usage: string,
  ) {
    const rest = [...words];
    for (let word = rest.shift(); word; word = rest.shift()) {
      const flag = word.quoted ? null : /^--([a-z][\w-]*)(?:=(.*))?$/i.exec(word.text);
      if (!flag?.[1]) {
        this.words.push(word);
        continue;
      }
      const name = flag[1].replaceAll("-", "_");
      const names = Object.keys(known).map((each) => `--${each}`);
      if (!Object.hasOwn(known, name))
        throw this.mistake(`There is no option --${flag[1]}.${didYouMean(`--${name}`, names)}`);
      if (known[name] === "switch" && flag[2] !== undefined)
        throw this.mistake(`--${name} takes no value. Give it alone, or leave it out.`);
      const value = known[name] === "switch" ? "" : (flag[2] ?? rest.shift()?.text);
      if (value === undefined) throw this.mistake(`--${name} needs a value.`);
      this.flags.set(name, value);
    }
  }

  get left(): number {
    return this.words.length;
  }

  peek(): Word | undefined {
    return this.words[0];
  }

  mistake(problem: string): Refusal {
    return new Refusal(`${problem} Usage: ${this.usage}`);
  }

  next(what: string): string {
    const word = this.words.shift();
    if (!word) throw this.mistake(`Give ${what}.`);
    return word.text;
  }

  /** One quoted text, or every remaining word. */
  text(what: string): string {
    if (this.words.some((word) => word.quoted) || !this.words.length) return this.next(what);
    return this.words
      .splice(0)
      .map((word) => word.text)
      .join(" ");
  }

  choice<T extends string>(what: string, known: readonly T[]): T {
    const word = this.next(`${what}: ${known.join(", ")}`);
    const found = known.find((name) => name === word.toLowerCase());
    if (!found)
      throw new Refusal(`"${word}" is not ${what}.${didYouMean(word, known)} Choose from: ${known.join(", ")}.`);
    return found;
  }

  index(what: string, count: number): number {
    return indexIn(this.next(`the ${what}'s number`), what, count);
  }

  /** `layer L`, `head L.H`, `neuron L i` or `edge L.H K`. */
  unit(kinds: readonly Unit["kind"][], { layers }: Layered = requireLoaded().info.model): Unit {
    const { info } = requireLoaded();
    const kind = this.choice("a part of the model", kinds);
    const [first = "", second, extra] = this.next(`the ${kind}'s address`).split(".");
    if (extra !== undefined || (kind === "layer" && second !== undefined))
      throw this.mistake(`That is not the address of a ${kind}.`);
    const layer = indexIn(first, "layer", layers.length);
    if (kind === "layer") return { kind, layer, index: 0, key: 0 };
    const noun = kind === "edge" ? "head" : kind;
    const index = indexIn(second ?? this.next(`the ${noun}'s number too`), noun, unitsIn({ layers }, layer, noun));
    const noPattern = kind === "edge" && layers[layer]?.no_attention;
    if (noPattern) throw new Refusal(`Layer ${layer} has no pattern, so no edges. ${noPattern}`);
    return { kind, layer, index, key: kind === "edge" ? this.index("token", info.n_positions) : 0 };
  }

  flag(name: string): string | undefined {
    return this.flags.get(name);
  }

  /** Call before acting, so that a stray word is refused and not ignored. */
  end(): void {
    const extra = this.words[0];
    if (extra) throw this.mistake(`Didn't expect "${extra.text}".`);
  }
}

type Layered = Pick<ModelInfo, "layers">;

export function unitsIn(model: Layered, layer: number, noun: "head" | "neuron" | "expert"): number {
  const found = model.layers[layer];
  const absent = noun === "head" ? !found?.has_heads && found?.no_attention : found?.no_neurons;
  if (absent) throw new Refusal(`Layer ${layer} has no ${noun}s to show. ${absent}`);
  if (noun !== "head" && noun !== mlpUnit(found))
    throw new Refusal(`Layer ${layer} has ${mlpUnit(found)}s, not ${noun}s. Use: ${mlpUnit(found)} ${layer} 0`);
  return { head: found?.n_heads, neuron: found?.d_mlp, expert: found?.n_experts }[noun] ?? 0;
}

export function numberIn(text: string, what: string, low: number, high = Infinity): number {
  const value = /^[+-]?(\d+\.?\d*|\.\d+)(e[+-]?\d+)?$/i.test(text) ? Number(text) : NaN;
  if (Number.isFinite(value) && value >= low && value <= high) return value;
  const bounds = low === -Infinity ? "" : high === Infinity ? ` of ${low} or more` : ` from ${low} to ${high}`;
  throw new Refusal(`${what} must be a number${bounds}, not "${text}".`);
}

export function wholeIn(text: string, what: string, low: number, high: number): number {
  if (/^[+-]?\d+$/.test(text) && Number(text) >= low && Number(text) <= high) return Number(text);
  throw new Refusal(`${what} must be a whole number from ${low} to ${high}, not "${text}".`);
}

export function indexIn(text: string, what: string, count: number): number {
  if (/^\d+$/.test(text) && Number(text) < count) return Number(text);
  throw new Refusal(
    `There is no ${what} ${text}. ${count === 1 ? "The only one is 0" : `Choose one from 0 to ${count - 1}`}.`,
  );
}

export function requireLoaded(): Loaded {
  const { loaded, status, connection } = getState();
  if (loaded) return loaded;
  if (connection !== "open") throw new Refusal(NOTHING_OPEN);
  throw status?.model ? new Refusal("Nothing has been run yet. Type a prompt, and run it.") : noModel();
}
