import fc from "fast-check";
import { expect, test } from "vitest";

import type { WhyReport } from "../api/messages.generated";
import { graphOf } from "./graph/graph";
import { layoutOf, neighbourOf, NODE_HEIGHT } from "./graph/layout";
import { chance, counted, partName, partNamed } from "./names";
import { locate, stretchesOf } from "./text";

const node = (id: string, score = 1) => ({ id, part: partNamed(id), score, culprit: false, reading: null });

function reportOf(names: string[], edges: [string, string, number][] = []): WhyReport {
  const tokens = [..."abcdefgh"];
  const diagram = {
    nodes: [...names, "answer@7"].map((name) => node(name)),
    edges: edges.map(([source, target, effect]) => ({ source, target, effect, weight: 10 * effect })),
  };
  const question = { target: " x", part: null };
  return { tokens, token_scores: tokens.map(() => 1), heads: [], neurons: [], proof: null, question, diagram } as never;
}

const cells = fc.uniqueArray(
  fc
    .tuple(fc.constantFrom("head", "neuron"), fc.nat(30), fc.nat(20), fc.nat(7))
    .map(([kind, layer, index, position]) => `${kind} ${layer}.${index}@${position}`),
  { maxLength: 80, size: "max" },
);

test("a part's name reads back as the part", () => {
  for (const name of ["neuron 9.120@3", "token@2", "error 4@1"]) expect(partName(partNamed(name))).toBe(name);
  expect(partNamed("neuron 9.120")).toBeNull();
  expect(counted(["neuron 1.2@3", "neuron 1.2@4", "head 0.1@3"].map(partNamed))).toBe("1 head and 1 neuron");
  expect([0.0638, 0.995, 0.9999, 1e-7].map(chance)).toEqual(["6.4%", "99.5%", ">99.9%", "<0.001%"]);
});

test("no two nodes overlap, later layers stand higher, and the arrow keys reach every node", () => {
  fc.assert(
    fc.property(cells, fc.integer({ min: 200, max: 3000 }), (names, width) => {
      const layout = layoutOf(graphOf(reportOf(names), [], true), width, 500);
      const wrong = layout.nodes.filter((a, at) =>
        layout.nodes.slice(0, at).some((b) => {
          const meet = Math.abs(a.x - b.x) < (a.width + b.width) / 2 && Math.abs(a.y - b.y) < NODE_HEIGHT;
          return meet || (a.level - b.level) * (a.y - b.y) > 0 || (a.position - b.position) * (a.x - b.x) < 0;
        }),
      );
      expect(wrong).toEqual([]);
      const reached = new Set(["answer@7"]);
      for (const key of reached)
        for (const arrow of ["ArrowUp", "ArrowDown", "ArrowLeft", "ArrowRight"])
          reached.add(neighbourOf(layout, key, arrow)?.key ?? key);
      expect(reached.size).toBe(layout.nodes.length);
    }),
    { numRuns: 20 },
  );
});

test("a collapsed group has the sum of its members' outer edges, and no weight for those into it", () => {
  const [a, b] = ["neuron 0.1@2", "neuron 1.1@2"];
  const edges: [string, string, number][] = [
    ["token@2", a, 1],
    ["token@2", b, 2],
    [a, b, 4],
    [a, "answer@7", 8],
    [b, "answer@7", -16],
  ];
  expect(graphOf(reportOf(["token@2", a, b], edges), [{ name: "g", nodes: [a, b] }], true).edges).toEqual([
    { source: "token@2", target: "group g", effect: 3, weight: null },
    { source: "group g", target: "answer@7", effect: -8, weight: -80 },
  ]);
});

test("a long text keeps its strong tokens and its end, and folds the rest without losing a share", () => {
  const shares = Array.from({ length: 300 }, (_, at) => (at === 150 ? -0.5 : 0.001));
  const stretches = stretchesOf({ token_shares: shares, tokens: shares.map(String) } as WhyReport, [10, 11, 12], false);
  const shown = stretches.filter(({ kind }) => kind === "token").map(({ start }) => start);
  expect([shown.length, shown.slice(0, 5), shown.at(-1)]).toEqual([15, [148, 149, 150, 151, 152], 299]);
  expect(stretches.filter(({ kind }) => kind === "image")).toMatchObject([{ start: 10, stop: 13 }]);
  expect(stretches.reduce((sum, { share }) => sum + share, 0)).toBeCloseTo(-0.201);
});

test("messages are found at tokens' boundaries, and not inside the template", () => {
  const tokens = ["<s>", "user", "\n", "a", "</s>", "assistant", "\n", "Hi", " you", "user", " a", "assistant"];
  expect(locate(tokens, ["a", "Hi you", "a", "dropped"], tokens.length)).toEqual([
    [{ text: "a", position: 3 }],
    [
      { text: "Hi", position: 7 },
      { text: " you", position: 8 },
    ],
    [{ text: "a", position: 10 }],
    null,
  ]);
});

test("the words between two images are not taken for a part of either", () => {
  const tokens = ["▦0/0,0", "<row>", "▦0/1,0", "and", "▦1/0,0", "?"];
  const report = { tokens, token_shares: tokens.map(() => 0.1) } as WhyReport;
  expect(stretchesOf(report, [0, 2, 4], false).map(({ kind, start }) => `${kind} ${start}`)).toEqual([
    "image 0",
    "token 3",
    "image 4",
    "token 5",
  ]);
});
