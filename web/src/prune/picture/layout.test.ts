import { expect, test } from "vitest";

import { initialBench, reduce } from "../state/reducer";
import { inside, layerAt, layoutOf, slabsOf, turned, USUAL_ANGLE } from "./layout";

const corpus = { source: "sampled", name: "", window: 8, windows: 1, healWindows: 1 };
const stamp = { actor: "person", input: "mouse", time: 0 } as const;

function benchWithout(layers: number, gone: number[]) {
  const initial = initialBench({ id: "", fingerprint: "", layers, fixed: [], corpus });
  return reduce(reduce(initial, { type: "propose", layers: gone, reason: "" }, stamp), { type: "accept" }, stamp);
}

test.each([12, 30, 80])("%i layers fill the stage, and a slab's front and side both point at it", (layers) => {
  const [layout, bench] = [layoutOf(883, 577, 13, layers), benchWithout(layers, [3, 4])];
  expect(layout.stack.height / 577).toBeGreaterThan(0.8);
  slabsOf(layout, bench, null).forEach(({ x, y, width, height, depth, place }, layer) => {
    if (place === "tray") return;
    expect(layerAt(layout, bench, { x: x + width / 2, y: y + height / 2 })).toBe(layer);
    expect(layerAt(layout, bench, { x: x + width + depth / 2, y: y + height / 2 - (depth / 2) * layout.rise })).toBe(
      layer,
    );
  });
  expect(layerAt(layout, bench, layout.tray)).toBeNull();
});

test.each([-900, -40, 60, 900].flatMap((x) => [-900, 30, 900].map((y) => ({ x, y }))))(
  "turned by a drag of %o, the stack stays on the stage and each slab's side points at it",
  (drag) => {
    const [layout, bench] = [layoutOf(883, 577, 13, 30, turned(USUAL_ANGLE, drag)), benchWithout(30, [3])];
    slabsOf(layout, bench, null).forEach(({ x, y, width, height, depth, place }, layer) => {
      if (place === "tray") return;
      expect(y - depth * layout.rise).toBeGreaterThan(0);
      expect(x + width + depth).toBeLessThan(layout.tray.x);
      const side = { x: x + width + depth * 0.9, y: y + height / 2 - depth * 0.9 * layout.rise };
      expect(layerAt(layout, bench, side)).toBe(layer);
    });
  },
);

test("79 removed layers all lie in the tray", () => {
  const layout = layoutOf(883, 577, 13, 80);
  const slabs = slabsOf(layout, benchWithout(80, [...Array(79).keys()]), null).slice(0, 79);
  for (const { x, y, width, height } of slabs) expect(inside(layout.tray, { x: x + width, y: y + height })).toBe(true);
});
