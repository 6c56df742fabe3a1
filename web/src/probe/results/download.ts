/** What is on show of a result, as the library names it. Downloads and the exported script are made from this. */

import type { ResultView } from "../../api/messages.generated";
import type { Look } from "../state/types";
import { circuitOf, openingSize } from "./circuit";
import type { Quantity } from "./quantities";
import { examplesIn, kindOf, type Result } from "./result";
import type { Sheet } from "./sheet";

/** By tensor, where the method's first figure doesn't draw it. A tensor's own name gives a plain heatmap. */
const FIGURES: Record<string, string> = {
  head: "heads",
  mlp: "layers",
  attention: "layers",
  neuron: "neurons",
  mass: "mass",
  by_layer: "layers",
  effect: "effect",
  weight: "weight",
};

function figureOf(result: Result, { name, each, over }: Quantity): Pick<ResultView, "figure" | "quantity"> {
  if (result.facts.method === "regions") return { figure: name === "effect" ? "regions" : name };
  if (kindOf(result) === "sweep") return { figure: "sweep", quantity: name };
  if (kindOf(result) === "lens") return { figure: "grid", quantity: name === "top" ? null : each };
  return { figure: over ? (over === "image" ? "map" : "tokens") : (FIGURES[each] ?? result.figures[0]) };
}

export function viewOf(result: Result, sheet: Sheet | null, { size }: Look): ResultView {
  if (result.tensors.joins) return { figure: "diagram", edges: circuitOf(result, size ?? openingSize(result)).count };
  if (!sheet) return {};
  const { quantity, example } = sheet;
  const figure = figureOf(result, quantity);
  if (example !== null && examplesIn(result) > 1)
    return { ...figure, tensor: quantity.normalized ? quantity.name : quantity.each, example };
  const summary = quantity.summary?.[0];
  if (summary && result.tensors[summary]) return { ...figure, tensor: summary };
  const listed = result.tensors[quantity.each]?.axes.includes("example");
  return { ...figure, tensor: quantity.each, example: listed ? "mean" : null };
}
