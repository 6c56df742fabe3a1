import { expect, test } from "vitest";

import { cellAt, cellName, isRounding, isSignificant, reading, scaleOf, spanText, spelled, topCells } from "./cells";
import { circuitOf, faithfulnessAt } from "./circuit";
import { neighbour, pageOf, pooled } from "./grid";
import { partOfCell } from "./parts";
import { quantitiesOf } from "./quantities";
import { decode, meanOver, pick, type Result } from "./result";
import { sheetOf } from "./sheet";
import { saved } from "../../explore/state/types";

type Given = Record<string, [axes: Record<string, number>, values: number[]]>;

function result(tensors: Given, labels: Result["labels"], metadata: Record<string, unknown>): Result {
  const packed = Object.entries(tensors).map(([name, [axes, values]]) => [
    name,
    {
      axes: Object.keys(axes),
      shape: Object.values(axes),
      data: Buffer.from(Float32Array.from(values).buffer).toString("base64"),
    },
  ]);
  return decode({ tensors: Object.fromEntries(packed), labels, metadata, figures: [], omitted: [] });
}

function sheet(of: Result, name: string, example: number | null = null) {
  const quantity = quantitiesOf(of).find((each) => each.name === name);
  if (!quantity) throw new Error(`There is no quantity ${name}.`);
  return sheetOf(of, quantity, example);
}

const cells = { layer: 2, head: 2 };
const grouped = (direction: string) =>
  result(
    {
      effect: [{ example: 2, ...cells }, [1, 2, 3, NaN, 3, 2, -9, 4]],
      mean_effect: [cells, [2, 2, -3, 4]],
      effect_low: [cells, [1, -1, -9, NaN]],
      effect_high: [cells, [3, 3, -1, NaN]],
      significant: [cells, [1, 0, 0, 0]],
      rounding: [{ example: 2, ...cells }, [2, 2, 2, NaN, 3, 3, 3, 3]],
      within_rounding: [cells, [0, 1, 0, 0]],
      reach: [cells, [0.5, 0.5, 1, 1]],
      normalized: [cells, [1, 1, -1.5, 2]],
      baseline: [{ example: 2 }, [0, 1]],
      source_score: [{ example: 2 }, [2, 3]],
    },
    { example: ["a", "b"], layer: ["3", "7"], head: ["0 (heads 0, 1)", "1 (heads 2, 3)"] },
    { method: "patch", direction, site: "attn.hook_v" },
  );

test("an axis is picked from or averaged over wherever it lies, and a missing value is left out of a mean", () => {
  const { effect } = grouped("denoise").tensors;
  expect([...pick(effect, "layer", 1).data]).toEqual([3, NaN, -9, 4]);
  expect([...meanOver(effect, "example").data]).toEqual([2, 2, -3, 4]);
});

test("one example's normalized effect is divided by its own clean minus corrupt score, in either direction", () => {
  expect([...sheet(grouped("denoise"), "normalized", 1).values]).toEqual([1.5, 1, -4.5, 2]);
  expect([...sheet(grouped("noise"), "normalized", 1).values]).toEqual([-1.5, -1, 4.5, -2]);
});

test("cells go by real layer numbers, and a shared V stands for all the heads that it serves", () => {
  const of = grouped("denoise");
  const effect = sheet(of, "effect");
  expect([cellAt(effect, { layer: 7, head: 1 }), cellAt(effect, { layer: 1, head: 1 })]).toEqual([3, null]);
  expect([spelled(effect, 3), cellName(effect, 3)]).toEqual(["7.1", "head 7.1 (heads 2, 3)"]);
  expect(partOfCell(of, effect, 3)).toMatchObject({ unit: { layer: 7, index: 2 }, heads: [2, 3] });
  expect(scaleOf(effect, saved.parse({}).display)).toMatchObject({ mapping: "signed", low: -4, high: 4 });
  expect([neighbour(effect, 1, 1, 0), neighbour(effect, 1, 0, 1)]).toEqual([null, 3]);
});

test("a dot needs more than an interval that excludes zero, and one example has none", () => {
  const dots = (example: number | null) =>
    [0, 1, 2, 3].map((cell) => isSignificant(sheet(grouped("denoise"), "effect", example), cell));
  expect([dots(null), dots(0)]).toEqual([
    [true, false, false, false],
    [false, false, false, false],
  ]);
  expect(reading(sheet(grouped("denoise"), "effect"), 2).slice(2)).toEqual([
    "95% interval [-9, -1]",
    "May be chance, allowing for the number of cells.",
  ]);
});

test("an example is within rounding by its own effect and limit, also where it is shown normalized", () => {
  const marks = (example: number | null) =>
    [0, 1, 2, 3].map((cell) => isRounding(sheet(grouped("denoise"), "normalized", example), cell));
  expect([marks(null), marks(1)]).toEqual([
    [false, true, false, false],
    [true, true, false, false],
  ]);
});

test("a normalized cell says what is within reach, and an unbounded interval says so", () => {
  expect(reading(sheet(grouped("denoise"), "normalized"), 0).at(-1)).toContain("every matched token patched, is +0.5");
  expect(spanText(-Infinity, Infinity)).toBe("[−∞, ∞]");
});

test("a layer that lacks the site leads nowhere", () => {
  const of = result({ mean_effect: [{ layer: 2 }, [NaN, 1]] }, {}, { missing: { 0: "It is recurrent." } });
  expect([0, 1].map((cell) => partOfCell(of, sheet(of, "effect"), cell)?.unit?.layer)).toEqual([undefined, 1]);
});

test("a position of the corrupt prompt leads to the clean token that stands for it", () => {
  const of = result(
    { mean_effect: [{ layer: 1, position: 3 }, [1, 2, 3]] },
    { layer: ["0"], position: ["-3 a", "-2 b", "-1 c"] },
    { direction: "denoise", token_ids: [[5, 6, 7]], alignment: [[[], [0], [1]]] },
  );
  expect([0, 1, 2].map((cell) => partOfCell(of, sheet(of, "effect"), cell)?.position)).toEqual([undefined, 0, 1]);
});

test("a sink is outside the range and the ranking, and an image's patches keep their positions", () => {
  const image = { positions: [1, 2, 3], boxes: [], tiles: [], size: [1, 1], preview: "", sinks: [2] };
  const metadata = { method: "attention.relevance", tokens: [..."abcde"], sinks: [0, 2], image };
  const of = result({ map: [{ key: 5 }, [50, 1, 99, 3, 7]] }, {}, metadata);
  const [onImage, onText] = [sheet(of, "image"), sheet(of, "map")];
  expect(topCells(onImage).map((cell) => spelled(onImage, cell))).toEqual(["3", "1"]);
  expect([onImage, onText].map((each) => scaleOf(each, saved.parse({}).display).high)).toEqual([3, 7]);
});

test("pooling keeps the largest cell of each box, whatever its sign, and pages end at the last column", () => {
  const values = Array.from({ length: 2 * 3072 }, (_, cell) => (cell === 5000 ? -9 : cell % 7 ? 1 : NaN));
  const wide = sheet(result({ mean_effect: [{ layer: 2, neuron: 3072 }, values] }, {}, {}), "effect");
  const grid = pooled(wide, 100, 400);
  expect([grid.rows, grid.columns, grid.cells.includes(5000)]).toEqual([2, 384, true]);
  expect(grid.cells.every((cell) => Number.isFinite(values[cell]))).toBe(true);
  expect([null, 3061, 1].map((cell) => pageOf(wide, cell, 10))).toEqual([
    [3062, 3072],
    [3052, 3062],
    [0, 10],
  ]);
});

test("a circuit holds the edges that have joined by its size, and has a faithfulness only where one was measured", () => {
  const node = (name: string) => ({ name, kind: name, layer: null, head: null });
  const edge = { edge: 3 };
  const of = result(
    {
      score: [edge, [1, -3, 2]],
      source: [edge, [0, 0, 1]],
      input: [edge, [0, 1, 1]],
      joins: [edge, [3, 1, 3]],
      order: [{ rank: 3 }, [1, 2, 0]],
      size: [{ size: 2 }, [0, 3]],
      faithfulness: [{ size: 2 }, [0, 1]],
    },
    {},
    {
      nodes: ["embed", "mlp0", "logits"].map(node),
      inputs: [
        { name: "mlp0", kind: "mlp", nodes: [1] },
        { name: "logits", kind: "logits", nodes: [2] },
      ],
    },
  );
  expect(circuitOf(of, 2)).toMatchObject({ count: 1, edges: [{ name: "embed->logits", score: -3 }] });
  expect([faithfulnessAt(of, 1), faithfulnessAt(of, 3)?.value]).toEqual([null, 1]);
});
