import { expect, test } from "vitest";

import type { Batch } from "../source/source";
import { fromLink, toLink } from "./link";
import { needs } from "./needs";
import { receive } from "./reducers";
import { parseWork, workOf } from "./saved";
import { heatAt, windowOf } from "./select";
import { FRESH_WORK, getState, type State } from "./store";

const model = { n_layers: 2, layers: [0, 1].map(() => ({ n_heads: 4, d_mlp: 8 })) };

/** Level 1 for positions [start, stop), in which a value spells its layer, part and position. */
function batch(start: number, stop: number, id = "a"): Batch {
  const count = stop - start;
  const data = Float32Array.from(
    { length: 8 * count },
    (_, at) => Math.floor(at / count) * 1000 + start + (at % count),
  );
  const info = { id, model, n_positions: stop, prompt_length: 3, tokens: [] };
  return { header: { start, shape: [2, 4, count], info, predictions: { [stop - 1]: [] } }, data } as unknown as Batch;
}

const after = (state: State, next: Batch): State => ({ ...state, ...receive(state, next, "end") });

test("batches add up, and the playhead follows them until the user moves it", () => {
  const state = after(after(getState(), batch(0, 3)), batch(3, 5));
  expect([state.position, heatAt(state.loaded, 1, 2, 1), heatAt(state.loaded, 1, 2, 4)]).toEqual([4, 6001, 6004]);
  expect(after({ ...state, position: 2 }, batch(5, 6)).position).toBe(2);
});

test("a selection that another recording lacks is dropped", () => {
  const state = { ...after(getState(), batch(0, 9)), selection: { kind: "edge" as const, layer: 1, index: 0, key: 8 } };
  expect(after(state, batch(0, 3, "b")).selection).toBeNull();
});

test("only what is in view is fetched, and one head never brings the others", () => {
  const state = after(getState(), batch(0, 1000));
  expect(needs(state)).toEqual({});
  expect(needs({ ...state, view: { ...state.view, level: 2 } }).attention).toMatchObject({ start: 952, stop: 1000 });
  const head = needs({
    ...state,
    view: { ...state.view, level: 3, block: "attn", head: 2 },
    selection: { kind: "head", layer: 0, index: 2, key: 0 },
  });
  expect(Object.keys(head).sort()).toEqual(["inspection", "pattern", "sources"]);
  expect([head.pattern?.head, head.sources?.head]).toEqual([2, 2]);
});

test("a window always holds the focus", () => {
  for (let position = 0; position < 101; position++) {
    const [start, stop] = windowOf(position, 101, 48);
    expect([start <= position && position < stop, stop - start]).toEqual([true, 48]);
  }
});

test("a link and a saved tab read back as they were written, and nonsense is ignored", () => {
  const changes = {
    view: { level: 3 as const, layer: 0, block: "attn" as const, head: 10, cut: null },
    selection: { kind: "head" as const, layer: 0, index: 10, key: 0 },
    highlights: [{ kind: "layer" as const, layer: 0, index: 0, key: 0 }],
    display: { ...FRESH_WORK.display, dimSink: false, thresholds: { heat: 2.5, attention: 0, mlp: 0, stream: 1e-7 } },
  };
  const state = { ...after(getState(), batch(0, 3)), ...changes };
  expect(fromLink(toLink(state))).toEqual({
    ...changes,
    recording: "a",
    position: 2,
    workspace: "explore",
    chat: null,
  });
  expect(fromLink("#level=9&contrast=0&select=x")).toMatchObject({
    view: FRESH_WORK.view,
    display: FRESH_WORK.display,
    selection: null,
  });
  expect(parseWork(JSON.parse(JSON.stringify(workOf(state))))).toEqual(workOf(state));
  expect(parseWork({ ...workOf(state), runs: 3 })).toBeNull();
});
