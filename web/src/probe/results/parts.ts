/** From a cell or a node to the part of the model, and the token of the clean prompt, that it stands for. */

import type { Unit } from "../../api/messages.generated";
import { addressOf, labelsOf } from "./cells";
import type { Node } from "./circuit";
import { kindOf, type Result } from "./result";
import type { Sheet } from "./sheet";

export interface Part {
  unit: Unit | null;
  /** All the query heads that a shared K or V serves. */
  heads?: number[];
  /** Half of a layer. */
  block?: "attn" | "mlp";
  position: number | null;
  /** Whether switching the unit off, at that position if there is one, tests what the cell shows. */
  ablatable: boolean;
}

/** Denoising runs the corrupt prompt, so there the clean one is the source. */
export const cleanIds = ({ facts }: Result, example: number): number[] | undefined =>
  (facts.direction === "denoise" ? facts.source_ids : facts.token_ids)[example];

function cleanPosition({ facts }: Result, example: number, position: number): number | null {
  const at = position < 0 ? position + (facts.token_ids[example]?.length ?? 0) : position;
  if (at < 0) return null;
  return facts.direction === "denoise" ? (facts.alignment[example]?.[at]?.at(-1) ?? null) : at;
}

export function partOfCell(result: Result, sheet: Sheet, cell: number): Part | null {
  const [address, labels] = [addressOf(sheet, cell), labelsOf(sheet, cell)];
  if (Number.isNaN(sheet.values[cell]) && (labels.layer ?? "") in result.facts.missing) return null;
  const { span_ends, region_positions } = result.facts;
  const ofGroup = span_ends[sheet.example ?? 0]?.[address.span ?? -1] ?? region_positions[address.region ?? -1]?.[0];
  const token = address.position ?? address.pos ?? address.key ?? ofGroup;
  const position = token === undefined ? null : cleanPosition(result, sheet.example ?? 0, token);
  if (token !== undefined && position === null) return null;
  const { layer } = address;
  if (layer === undefined || labels.layer !== String(layer))
    return position === null ? null : { unit: null, position, ablatable: false };

  const ablatable = !("key" in address || "span" in address || "strength" in address) && kindOf(result) !== "lens";
  const kind = (["head", "neuron", "expert"] as const).find((name) => name in address);
  if (kind) {
    const heads = /\(heads (.*)\)/
      .exec(labels.head ?? "")?.[1]
      ?.split(",")
      .map(Number);
    return { unit: { kind, layer, index: heads?.[0] ?? address[kind] ?? 0, key: 0 }, heads, position, ablatable };
  }
  const site = sheet.quantity.site ?? result.facts.site ?? "";
  const block = site.includes("attn") ? "attn" : site.includes("mlp") ? "mlp" : undefined;
  return { unit: { kind: "layer", layer, index: 0, key: 0 }, block, position, ablatable };
}

export function partOfNode({ layer, head }: Node): Part | null {
  if (layer === null) return null;
  const shared = { position: null, ablatable: true };
  return head === null
    ? { ...shared, unit: { kind: "layer", layer, index: 0, key: 0 }, block: "mlp" }
    : { ...shared, unit: { kind: "head", layer, index: head, key: 0 } };
}
