import * as THREE from "three";
import { expect, test } from "vitest";

import type { LayerInfo, PartReading, WhyNode, WhyPart, WhyProof, WhyReport } from "../../../api/messages.generated";
import { range } from "../../../charts/statistics";
import { partName } from "../../../why/names";
import { circuitScale } from "../../scales";
import { saved } from "../../state/types";
import { circuitPose, FIELD_OF_VIEW } from "../layout";
import { between } from "./between";
import { boxAround, CALLOUT_HEIGHT, overlap } from "./callouts";
import { type CircuitInputs, circuitPicture } from "./circuitPicture";
import { leadOf } from "./ends";
import { onPlate, projection } from "./geometry";
import { graphOf, meaningOf, pathsThrough, tokenPart } from "./graph";

const part = (kind: WhyPart["kind"], layer: number, index: number, position: number): WhyPart => ({
  kind,
  layer,
  index,
  position,
  site: null,
});
const reading = (caption: string, caption_from: PartReading["caption_from"]) =>
  ({ caption, caption_from }) as PartReading;
const node = (own: WhyPart, score: number): WhyNode => ({
  ...{ id: partName(own), part: own, score, activation: 1, culprit: false, unexplained: null, story: null },
  reading: reading(`word ${own.index}`, "words"),
});

/** Token 2 feeds one early neuron, which feeds 28 parts at the last token, crowded into the last four layers. */
function report(layers: number, length: number): WhyReport {
  const last = length - 1;
  const early = node(part("neuron", 1, 5, 2), 0.5);
  const late = range(0, 28).map((n) =>
    node(
      part(n % 4 ? "neuron" : "head", layers - 1 - (n % 3), n % 4 ? 30 * n : n / 4, last),
      (n === 5 ? -1 : 1) * (2 - n / 15),
    ),
  );
  const [token, answer] = [node(tokenPart(2), 1), node({ ...tokenPart(last), kind: "answer" }, 3)];
  const edge = (source: WhyNode, target: WhyNode, effect: number) => ({
    source: source.id,
    target: target.id,
    effect,
    weight: effect,
  });
  const shares = range(0, length).map((at) => (at === 2 ? 0.6 : at === length - 5 ? -0.3 : 0.1 / length));
  const scored = (kind: string) =>
    late.filter((each) => each.part.kind === kind).map(({ part, score }) => ({ part, score }));
  return {
    ...{ stage: "names", sentences: [], notices: [], token_scores: shares, token_shares: shares },
    question: {
      position: last,
      target: " Paris",
      output: "next_token",
      target_ids: [7],
      prob: 0.8,
      against: null,
      part: null,
      units: "log-odds",
    },
    tokens: range(0, length).map((at) => ` w${at}`),
    heads: scored("head"),
    neurons: scored("neuron"),
    proof: {
      found: true,
      tried: 2,
      culprits: [late[1]?.part, early.part],
      prob_without: 0.03,
      instead: [{ id: 9, token: " Rome", prob: 0.4 }],
    },
    diagram: {
      nodes: [token, early, ...late, answer],
      edges: [
        edge(token, early, 0.001),
        ...late.flatMap((each, n) => [edge(early, each, 0.002 - n / 1e5), edge(each, answer, each.score)]),
      ],
      ...{ unexplained: 0.2, groups: [] },
    },
  } as unknown as WhyReport;
}

function pictureOf(shown: WhyReport, layers: number, changes: Partial<CircuitInputs> = {}) {
  const model = {
    n_layers: layers,
    layers: new Array<LayerInfo>(layers).fill({ n_heads: 8, d_mlp: 1000 } as LayerInfo),
  };
  return circuitPicture({
    ...{
      report: shown,
      model,
      groups: [],
      removed: new Set<string>(),
      edited: false,
      image: null,
      width: 900,
      height: 555,
    },
    scale: circuitScale(shown, saved.parse({}).display),
    measure: (text) => 7.5 * text.length,
    ...changes,
  });
}

test.each([
  [12, 10],
  [30, 60],
  [80, 1000],
])("with %i layers and %i tokens, each node is in its own cell, and no nodes or labels collide", (layers, length) => {
  const { glyphs, tags, frame } = pictureOf(report(layers, length), layers);
  expect(glyphs).toHaveLength(29);
  for (const { node: own, at, radius } of glyphs) {
    const [{ layer, position }, [x, y, depth]] = [own.part, at];
    const [left, right] = [position, position + 1].map((side) => onPlate(frame, frame.across[side], layer, depth)[0]);
    expect([x > left, x < right, y < frame.up[layer], y > frame.up[layer + 1]]).toEqual([true, true, true, true]);
    for (const other of glyphs.filter((each) => each.node !== own))
      expect(Math.hypot(x - other.at[0], y - other.at[1])).toBeGreaterThan(radius + other.radius);
  }
  const boxes = tags.map(({ name, offset, width }) => {
    const [x, y] = glyphs.find((glyph) => glyph.node.name === name).at;
    return boxAround([x + offset[0], y + offset[1]], width, CALLOUT_HEIGHT);
  });
  expect(boxes.length).toBeGreaterThan(5);
  expect(boxes.length).toBeLessThanOrEqual(30);
  expect(boxes.filter((box) => boxes.some((other) => other !== box && overlap(box, other)))).toEqual([]);
});

test("a later neuron stands further back, and heads stand in front of all", () => {
  const { glyphs } = pictureOf(report(12, 10), 12);
  const parts = glyphs.toSorted((a, b) => a.at[2] - b.at[2]).map(({ node: own }) => own.part);
  const sorted = parts.toSorted((a, b) => a.kind.localeCompare(b.kind) || a.index - b.index);
  expect(parts).toEqual(sorted);
});

test("a long prompt keeps the words that matter, and its folds count all the rest", () => {
  const { words } = pictureOf(report(12, 1000), 12);
  expect(words.map(({ from }) => from)).toEqual([0, ...words.slice(0, -1).map(({ to }) => to)]);
  expect(words.at(-1).to).toBe(1000);
  expect(words.filter(({ colour }) => colour).map(({ text, figure }) => [text, figure])).toEqual([
    ["·w2", "60%"],
    ["·w995", "−30%"],
  ]);
  expect(words.filter(({ folded }) => folded).every(({ text, from, to }) => text === `⋯${to - from}`)).toBe(true);
  expect(pictureOf(report(12, 10), 12).words.some(({ folded }) => folded)).toBe(false);
});

test("the scores alone give nodes, but no edge, ring or outcome; the proof adds its culprits", () => {
  const whole = report(12, 10);
  const first = pictureOf({ ...whole, proof: null, diagram: null }, 12);
  expect([first.glyphs.length, first.strokes, first.outcome]).toEqual([18, [], null]);
  expect(first.glyphs.some(({ node: own }) => own.culprit)).toBe(false);
  const proved = pictureOf({ ...whole, diagram: null }, 12);
  const ringed = proved.glyphs.filter(({ node: own }) => own.culprit).map(({ node: own }) => [own.name, own.score]);
  expect(ringed).toEqual([
    ["neuron 10.30@9", 2 - 1 / 15],
    ["neuron 1.5@2", null],
  ]);
  expect(proved.outcome).toMatchObject({
    caption: "without the 2 ringed neurons",
    text: "Rome",
    figure: "40%",
    note: "Paris falls to 3%",
  });
  const diffuse = { ...whole.proof, found: false, culprits: [], tried: 256, prob_without: 0.7 } as WhyProof;
  expect(pictureOf({ ...whole, proof: diffuse }, 12).outcome).toMatchObject({ text: "Paris", figure: "70%" });
});

test("a later stage starts from where the earlier one stands", () => {
  const whole = report(12, 10);
  const [before, after] = [pictureOf({ ...whole, diagram: null }, 12), pictureOf(whole, 12)];
  const start = between(before, after, 0);
  const places = (glyphs: typeof start.glyphs) =>
    Object.fromEntries(glyphs.filter(({ presence }) => presence).map(({ node: own, at }) => [own.name, at]));
  expect([places(start.glyphs), start.frame]).toEqual([places(before.glyphs), before.frame]);
  expect(start.strokes.every(({ presence }) => presence === 0)).toBe(true);
  expect(between(before, after, 1)).toBe(after);
});

test("the way from the main token to the strongest part is strong, however small its edges", () => {
  const { edges } = graphOf(report(12, 10));
  const strong = edges.filter((edge) => edge.strong).map(({ source, target }) => `${source} > ${target}`);
  expect(strong).toEqual(expect.arrayContaining(["token@2 > neuron 1.5@2", "neuron 1.5@2 > head 11.0@9"]));
  expect(strong).not.toContain("neuron 1.5@2 > neuron 11.810@9");
  const lit = [...pathsThrough(edges, "head 11.0@9")].map(({ source }) => source);
  expect(lit).toEqual(["head 11.0@9", "neuron 1.5@2", "token@2"]);
});

test("a removed node cuts its own edges and no others, and a node against the answer is blue", () => {
  const { glyphs, strokes } = pictureOf(report(12, 10), 12, { removed: new Set(["head 11.0@9"]) });
  expect(glyphs.filter(({ removed }) => removed).map(({ node: own }) => own.name)).toEqual(["head 11.0@9"]);
  expect(strokes.filter(({ cut }) => cut).map(({ target }) => target)).toEqual(["head 11.0@9", "answer@9"]);
  expect(glyphs.filter(({ colour }) => colour[2] > colour[0]).map(({ node: own }) => own.name)).toEqual([
    "neuron 9.150@9",
  ]);
});

test("the answer reads on from as much of the text's last line as fits", () => {
  const lead = (shown: WhyReport, room: number) => leadOf(shown, room, (text) => text.length);
  expect(lead(report(12, 6), 99)).toBe("w0 w1 w2 w3 w4 w5");
  expect(lead(report(12, 1000), 12)).toBe("… w998 w999");
  expect(lead({ ...report(12, 6), tokens: ["a", "b", "c", "\n", "d", "e", "f"] }, 99)).toBe("… de");
});

test("the strongest part keeps its name in a crowd, and one that fires on its own token gets none", () => {
  const shown = report(12, 10);
  shown.diagram.nodes[1].reading = reading("on “w2”, “city”", "examples");
  const { tags } = pictureOf(shown, 12);
  expect(tags.find(({ name }) => name === "head 11.0@9")?.kind).toBe("main");
  expect(tags.map(({ name }) => name)).not.toContain("neuron 1.5@2");
});

test("the outcome stays when the culprits are removed, and goes with any other edit", () => {
  const after = (...names: string[]) =>
    pictureOf(report(12, 10), 12, { edited: true, removed: new Set(names) }).outcome;
  expect(after("neuron 10.30@9", "neuron 1.5@2")?.text).toBe("Rome");
  expect([after("neuron 10.30@9"), after()]).toEqual([null, null]);
});

test("a name is cut between words, and a caption that names nothing gives none", () => {
  expect(meaningOf(reading("French, France, Paris", "words"))).toBe("French, France");
  expect(meaningOf(reading("on “city”, “town”", "examples"))).toBe("on “city”");
  const idle = [reading("on “of”", "examples"), reading("active on most text", "usual"), reading("", null), null];
  expect(idle.map(meaningOf)).toEqual([null, null, null, null]);
});

test("the framed camera shows a spot where it was laid out, and a turned one shows its depth", () => {
  const { frame } = pictureOf(report(12, 10), 12);
  const home = circuitPose({ ...frame, zoom: 1 });
  const seenFrom = (azimuth: number, depth: number) => {
    const camera = new THREE.PerspectiveCamera(FIELD_OF_VIEW, frame.width / frame.height);
    camera.position.setFromSphericalCoords(home.distance, home.polar, azimuth).add(new THREE.Vector3(...home.target));
    camera.lookAt(...home.target);
    camera.updateMatrixWorld();
    return projection(frame, home, camera)([700, 200, depth]).map(Math.round);
  };
  expect([seenFrom(0, 0), seenFrom(0, 1)]).toEqual([
    [700, 200],
    [700, 200],
  ]);
  expect(seenFrom(0.5, 1)[0] - seenFrom(0.5, 0)[0]).toBeGreaterThan(20);
});
