import { expect, test } from "vitest";

import type { Coordinate, Entries, Quantity, ResultDescription } from "../../api/messages.generated";
import { saved } from "../../explore/state/types";
import {
  cellAt,
  cellName,
  isRounding,
  isSignificant,
  reading,
  scaleOf,
  spanText,
  spelled,
  topCells,
  verdicts,
  wordsAt,
} from "./cells";
import { measuredCell, places } from "./graph";
import { neighbour, pageOf, pooled } from "./grid";
import { partOfCell, partOfNode } from "./parts";
import { decode, meanOver, pick, type Result, take } from "./result";
import { viewed, viewNamed } from "./view";

// No tensor or axis here has a name that a method uses: only the description may decide anything.

type Given = Record<string, [axes: Record<string, number>, values: number[]]>;
const { display } = saved.parse({});
const nulls = (names: string) => Object.fromEntries(names.split(" ").map((name) => [name, null]));

const quantity = (name: string, more: Partial<Quantity> = {}) =>
  ({
    ...nulls("mean interval significant count rounding divisor reach confirmed by_layer over group block"),
    ...{ name, title: name, tensor: name, units: "", scale: "signed", role: "finding", at: {}, lines: [] },
    ...{ worded: false, ablatable: true, example_titles: [], ...more },
  }) as Quantity;

const entries = (given: Partial<Entries>) =>
  ({ ...nulls("size labels numbers tokens positions heads boxes image"), sinks: [], ...given }) as Entries;

const coordinate = (kind: Coordinate["kind"], shared: Partial<Entries> = {}, more: Partial<Coordinate> = {}) => ({
  ...{ kind, title: kind, note: null, tensor: null, comparable: true, log: false, missing: {} },
  ...{ entries: entries(shared), by_example: [], ...more },
});

function result(tensors: Given, said: Partial<ResultDescription>, labels: Result["labels"] = {}): Result {
  const packed = Object.entries(tensors).map(([name, [axes, values]]) => [
    name,
    {
      axes: Object.keys(axes),
      shape: Object.values(axes),
      data: Buffer.from(Float32Array.from(values).buffer).toString("base64"),
    },
  ]);
  const description = { ...nulls("graph words reply coverage"), figures: [], ...said } as ResultDescription;
  return decode({
    tensors: Object.fromEntries(packed),
    labels,
    paged: false,
    shapes: Object.fromEntries(packed),
    description,
  });
}

function sheet(of: Result, name: string, example: number | null = null) {
  const found = viewed(of, { quantity: name, example, size: null }).sheet;
  if (found?.quantity.name !== name) throw new Error(`There is no quantity ${name}.`);
  return found;
}

const cells = { up: 2, across: 2 };
const shared: Partial<Quantity> = {
  tensor: "each",
  significant: "sure",
  rounding: { limit: "limit", within: "lost", precision: "bfloat16" },
};
const grouped = result(
  {
    each: [{ example: 2, ...cells }, [1, 2, 3, NaN, 3, 2, -9, 4]],
    all: [cells, [2, 2, -3, 4]],
    from: [cells, [1, -1, -9, NaN]],
    to: [cells, [3, 3, -1, NaN]],
    sure: [cells, [1, 0, 0, 0]],
    limit: [{ example: 2, ...cells }, [2, 2, 2, NaN, 3, 3, 3, 3]],
    lost: [cells, [0, 1, 0, 0]],
    most: [cells, [0.5, 0.5, 1, 1]],
    ratios: [cells, [1, 1, -1.5, 2]],
    before: [{ example: 2 }, [0, 1]],
    after: [{ example: 2 }, [2, 3]],
  },
  {
    quantities: [
      quantity("gain", { ...shared, mean: "all", interval: { low: "from", high: "to", level: 0.9 } }),
      quantity("share", { ...shared, mean: "ratios", divisor: { plus: "after", minus: "before" }, reach: "most" }),
      quantity("before", { role: "total" }),
    ],
    coordinates: {
      example: coordinate("example"),
      up: coordinate("layer", { numbers: [3, 7] }),
      across: coordinate("head", {
        heads: [
          [0, 1],
          [2, 3],
        ],
      }),
    },
  },
  { up: ["3", "7"], across: ["0 (heads 0, 1)", "1 (heads 2, 3)"] },
);

test("an axis is picked from, cut or averaged over wherever it lies, and a missing value is left out of a mean", () => {
  const { each } = grouped.tensors;
  expect([...pick(each, "up", 1).data]).toEqual([3, NaN, -9, 4]);
  expect([...take(each, 2, [1]).data]).toEqual([2, NaN, 2, 4]);
  expect([...meanOver(each, "example").data]).toEqual([2, 2, -3, 4]);
});

test("one example's values are divided by its own divisor, and the view names what is on show", () => {
  expect([...sheet(grouped, "share", 1).values]).toEqual([1.5, 1, -4.5, 2]);
  const shown = viewed(grouped, { quantity: "before", example: 1, size: 5 });
  expect(shown.view).toEqual({ quantity: "gain", example: 1 });
  expect(["each", "all"].map((name) => viewNamed(shown, name, false).example)).toEqual([1, null]);
});

test("cells go by real layer numbers, and a shared V stands for all the heads that it serves", () => {
  const gain = sheet(grouped, "gain");
  expect([cellAt(gain, { up: 7, across: 1 }), cellAt(gain, { up: 1, across: 1 })]).toEqual([3, null]);
  expect([spelled(gain, 3), cellName(gain, 3)]).toEqual(["7.1", "head 7.1 (heads 2, 3)"]);
  expect(partOfCell(gain, 3)).toMatchObject({ unit: { layer: 7, index: 2 }, heads: [2, 3], ablatable: true });
  expect(scaleOf(gain, display)).toMatchObject({ mapping: "signed", low: -4, high: 4 });
  expect([neighbour(gain, 1, 1, 0), neighbour(gain, 1, 0, 1)]).toEqual([null, 3]);
});

const marked = (mark: typeof isRounding, name: string, example: number | null) =>
  [0, 1, 2, 3].filter((cell) => mark(sheet(grouped, name, example), cell));

test("a dot needs more than an interval that excludes zero, and one example has none", () => {
  expect([marked(isSignificant, "gain", null), marked(isSignificant, "gain", 0)]).toEqual([[0], []]);
  expect(reading(sheet(grouped, "gain"), 2).slice(2)).toEqual([
    "90% interval [-9, -1]",
    "May be chance, allowing for the number of cells.",
  ]);
});

test("an example is within rounding by its own value and limit, also where it is shown divided", () => {
  expect([marked(isRounding, "share", null), marked(isRounding, "share", 1)]).toEqual([[1], [0, 1]]);
});

test("a cell says what is within reach, and an unbounded interval says so", () => {
  expect(reading(sheet(grouped, "share"), 0).at(-1)).toContain("every matched token patched, is +0.5");
  expect(spanText(-Infinity, Infinity)).toBe("[−∞, ∞]");
});

const along = (values: number[], only: Coordinate, ...quantities: Quantity[]) =>
  result({ x: [{ axis: values.length }, values] }, { quantities, coordinates: { axis: only } });

test("a layer that lacks the site leads nowhere, and a position leads to the clean token that stands for it", () => {
  const layers = sheet(along([NaN, 1], coordinate("layer", {}, { missing: { 0: "Recurrent." } }), quantity("x")), "x");
  expect([0, 1].map((cell) => partOfCell(layers, cell)?.unit?.layer)).toEqual([undefined, 1]);
  const tokens = sheet(along([1, 2, 3], coordinate("position", { positions: [null, 0, 1] }), quantity("x")), "x");
  expect([0, 1, 2].map((cell) => partOfCell(tokens, cell)?.position)).toEqual([undefined, 0, 1]);
});

test("a sink is outside the range and the ranking, and an image's patches keep their positions", () => {
  const image = { positions: [1, 2, 3], boxes: [], tiles: [], size: [1, 1], preview: "", sinks: [2], frames: [] };
  const maps = (["image", "text"] as const).map((over) => quantity(over, { tensor: "x", over }));
  const of = along([50, 1, 99, 3, 7], coordinate("position", { tokens: [..."abcde"], sinks: [0, 2], image }), ...maps);
  const [onImage, onText] = [sheet(of, "image"), sheet(of, "text")];
  expect([onImage.form, onText.form]).toEqual(["image", "tokens"]);
  expect(topCells(onImage).map((cell) => spelled(onImage, cell))).toEqual(["3", "1"]);
  expect([onImage, onText].map((each) => scaleOf(each, display).high)).toEqual([3, 7]);
});

test("a short example has its own tokens and words, no padding, and no mean", () => {
  const axes = { example: 2, up: 2, at: 2, place: 1 };
  const by_example = [entries({ size: 1, tokens: ["a"] }), entries({ tokens: ["b", "c"] })];
  const of = result(
    { which: [axes, [7, -1, 8, -1, 8, 8, 8, 7]], odds: [axes, [1, NaN, 2, NaN, 3, 4, 5, 6]] },
    {
      quantities: [quantity("odds", { at: { place: 0 } })],
      coordinates: { up: coordinate("layer"), at: coordinate("position", {}, { comparable: false, by_example }) },
      words: { ids: "which", scores: "odds", vocabulary: { 7: "seven", 8: "eight" } },
    },
  );
  const short = sheet(of, "odds");
  expect([short.example, short.averages, [...short.values], short.axes[1]?.labels]).toEqual([
    0,
    false,
    [1, 2],
    ["0 a"],
  ]);
  expect([wordsAt(of, short, 1), wordsAt(of, sheet(of, "odds", 1), 3)].flat()).toEqual([
    { word: "eight", score: 2 },
    { word: "seven", score: 6 },
  ]);
});

test("pooling keeps the largest cell of each box, whatever its sign, and pages end at the last column", () => {
  const values = Array.from({ length: 2 * 3072 }, (_, cell) => (cell === 5000 ? -9 : cell % 7 ? 1 : NaN));
  const said = { quantities: [quantity("x")], coordinates: { up: coordinate("layer"), at: coordinate("neuron") } };
  const wide = sheet(result({ x: [{ up: 2, at: 3072 }, values] }, said), "x");
  const grid = pooled(wide, 100, 400);
  expect([grid.rows, grid.columns, grid.cells.includes(5000)]).toEqual([2, 384, true]);
  expect(grid.cells.every((cell) => Number.isFinite(values[cell]))).toBe(true);
  expect([null, 3061, 1].map((cell) => pageOf(wide, cell, 10))).toEqual([
    [3062, 3072],
    [3052, 3062],
    [0, 10],
  ]);
});

function graphAt(size: number, joins: string | null) {
  const link = { link: 3 };
  const nodes = [
    { name: "in", kind: "token" as const, layer: null, index: null, position: 1 },
    { name: "n", kind: "neuron" as const, layer: 0, index: 12, position: 1 },
    { name: "out", kind: "logits" as const, layer: null, index: null, position: null },
  ];
  const of = result(
    {
      flow: [link, [1, -3, 2]],
      a: [link, [0, 0, 1]],
      b: [link, [1, 2, 2]],
      when: [link, [3, 1, 3]],
      kept: [{ n: 2 }, [0, 1]],
    },
    {
      quantities: [quantity("flow"), quantity("kept", { role: "detail" })],
      coordinates: { link: coordinate("edge"), n: coordinate("number", { numbers: [0, 3] }) },
      graph: {
        nodes,
        weight: "flow",
        source: "a",
        target: "b",
        inputs: [],
        joins,
        curve: "kept",
        opening: 3,
        note: "",
      },
    },
  );
  const { graph, view } = viewed(of, { quantity: null, example: null, size });
  if (!graph) throw new Error("There is no graph.");
  expect(view).toEqual({ quantity: "flow", size: graph.count });
  return graph;
}

test("a graph holds the edges that have joined by its size, and a curve's value only where one was measured", () => {
  expect(graphAt(2, "when")).toMatchObject({ count: 1, edges: [{ name: "in->out", score: -3 }] });
  expect([2, 3].map((size) => measuredCell(graphAt(size, "when")))).toEqual([null, 1]);
});

test("without an order of its own, a graph holds its strongest edges, and a neuron leads to its token", () => {
  const graph = graphAt(2, null);
  expect(graph.edges.map(({ name }) => name)).toEqual(["in->out", "n->out"]);
  expect([...places(graph).values()].map(([, y]) => Math.sign(y) + Math.floor(y))).toEqual([0, 1, 2]);
  expect(partOfNode(graph.nodes[1])).toMatchObject({ unit: { kind: "neuron", layer: 0, index: 12 }, position: 1 });
});

test("a cell that could stop at a tolerance says how many examples it took", () => {
  const tensors: Given = {
    each: [{ example: 3, across: 2 }, [1, 1, 1, 1, NaN, 1]],
    centre: [{ across: 2 }, [1, 1]],
    took: [{ across: 2 }, [2, 3]],
  };
  const stopping = result(tensors, {
    quantities: [quantity("each", { mean: "centre", count: "took" })],
    coordinates: { across: coordinate("head") },
    coverage: { finished: 3, begun: false, order: [1, 0, 2], fewest: 2 },
    prompts: [[], [], []],
  });
  expect(verdicts(sheet(stopping, "each"), 0)).toEqual(["It took 2 of the 3 examples."]);
  expect(verdicts(sheet(stopping, "each", 1), 0)).toEqual([]);
});
