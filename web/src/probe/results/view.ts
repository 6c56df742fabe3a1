/** What is on show of a result. Pictures, downloads and the exported script all go by the one `view`. */

import type { Quantity, ResultView } from "../../api/messages.generated";
import { type Graph, graphAt } from "./graph";
import { EXAMPLE, examplesIn, findingsOf, type Result, shapeNamed } from "./result";
import { type Sheet, sheetOf } from "./sheet";

/** What the user chose. Null is the result's own default. */
export interface Choice {
  quantity: string | null;
  example: number | null;
  size: number | null;
}

export interface Viewed {
  result: Result;
  /** The choice with its defaults filled in, as the library takes it. */
  view: ResultView;
  /** At most one of these. A result with no findings has neither. */
  sheet: Sheet | null;
  graph: Graph | null;
}

export function quantityChosen(result: Result, name: string | null | undefined): Quantity | undefined {
  const findings = findingsOf(result);
  return findings.find((quantity) => quantity.name === name) ?? findings[0];
}

/** Of a result that is `paged`, what was fetched last stays on show until the choice has arrived. */
export function viewed(result: Result, choice: Choice): Viewed {
  const quantity = quantityChosen(result, result.paged ? result.page?.asked.quantity : choice.quantity);
  if (!quantity) return { result, view: {}, sheet: null, graph: null };
  const sparse = result.description.graph;
  if (sparse?.weight === quantity.name) {
    const graph = graphAt(result, sparse, quantity, choice.size ?? sparse.opening);
    return { result, view: { quantity: quantity.name, size: graph.count }, sheet: null, graph };
  }
  const sheet = sheetOf(result, quantity, choice.example);
  const example = examplesIn(result) > 1 ? sheet.example : null;
  return { result, view: { quantity: quantity.name, example }, sheet, graph: null };
}

/** Every finding that has cells, for the same example. */
export const sheetsOf = (result: Result, example: number | null): Sheet[] =>
  findingsOf(result)
    .filter(({ name }) => name !== result.description.graph?.weight)
    .map((quantity) => sheetOf(result, quantity, example));

/** Another figure or tensor keeps the example; and if it draws what is on show, the whole view. */
export function viewNamed({ result, view }: Viewed, name: string, drawn: boolean): ResultView {
  const figure = drawn && result.description.figures.find((each) => each.name === name);
  if (figure && figure.form === "single" && figure.quantities.includes(view.quantity ?? "")) return { ...view, name };
  return { name, example: figure || shapeNamed(result, name)?.axes.includes(EXAMPLE) ? view.example : null };
}
