/** A 2D chart as data, from which it is drawn and exported. */

import type { Scale } from "./scale";

interface Named {
  name: string;
  title: string;
}

export interface Bars extends Named {
  kind: "bars";
  axis: string;
  quantity: string;
  labels: string[];
  values: number[];
  marked?: number;
}

/** Probabilities of tokens, beside those of another run if there is one. A null is below the other's top twenty. */
export interface Ranking extends Named {
  kind: "ranking";
  columns: string[];
  rows: { id: number; token: string; probs: (number | null)[] }[];
}

export interface Heatmap extends Named {
  kind: "heatmap";
  rowAxis: string;
  columnAxis: string;
  rows: string[];
  columns: string[];
  data: Float32Array;
  scale: Scale;
  markedRow?: number;
}

export type Chart = Bars | Ranking | Heatmap;
