import { expect, test } from "vitest";

import "../../workspaces";
import { cutOf } from "../scales";
import type { Batch } from "../../api/source";
import { fromLink, toLink, withLink } from "../../shell/state/link";
import { isOutdated, needs } from "./needs";
import { showing } from "./recordings";
import { receive } from "./reducers";
import { initialState, initialWork, parseWork, workOf } from "../../shell/state/saved";
import { heatAt } from "./select";
import { windowOf } from "../../charts/statistics";
import { getState, setState, type State, store } from "../../shell/state/store";
import type { Details } from "./types";

const model = { traits: { causal: true }, n_layers: 2, layers: [0, 1].map(() => ({ n_heads: 12, d_mlp: 8 })) };

/** Level 1 for positions [start, stop), in which a value spells its layer, part and position. */
function batch(start: number, stop: number, id = "a"): Batch {
  const count = stop - start;
  const data = Float32Array.from(
    { length: 8 * count },
    (_, at) => Math.floor(at / count) * 1000 + start + (at % count),
  );
  const info = { id, model, n_positions: stop, answer_position: stop - 1, prompt_length: 3, tokens: [] };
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
    display: {
      ...initialWork().display,
      dimSink: false,
      thresholds: { heat: 2.5, attention: 0, mlp: 0, stream: 1e-7, contribution: 0.25 },
    },
  };
  const state = { ...after(getState(), batch(0, 3)), ...changes };
  const opened = (link: string) => withLink({ ...state, ...initialWork() }, fromLink(link));
  expect(toLink(state)).toContain("recording=a");
  expect(opened(toLink(state))).toMatchObject({ ...changes, position: 2, workspace: "explore" });
  expect(opened("#level=9&contrast=0&select=x")).toMatchObject({
    view: initialWork().view,
    display: initialWork().display,
    selection: null,
  });
  expect(parseWork(JSON.parse(JSON.stringify(workOf(state))))).toEqual(workOf(state));
  expect(parseWork({ ...workOf(state), runs: 3 })).toBeNull();
});

test("a detail of another recording or comparison is outdated, and one of another token is not", () => {
  const runs = [
    { number: 1, shown: "old", baseline: null },
    { number: 2, shown: "a", baseline: "plain" },
  ] as State["runs"];
  const state = { ...after(getState(), batch(0, 3)), runs, run: 2 };
  const outdated = (slot: keyof Details, query: object, compare: State["compare"] = null) =>
    isOutdated({ ...state, compare, details: { [slot]: { query, ...query } } }, slot);
  for (const slot of ["attention", "neurons", "stream", "difference", "pattern", "inspection"] as const) {
    expect([outdated(slot, { recording: "a", position: 0 }), outdated(slot, { recording: "old" })]).toEqual([
      false,
      true,
    ]);
  }
  const minus = { recording: "a", against: "old" };
  expect([null, 1, "unedited" as const].map((compare) => outdated("mlp", minus, compare))).toEqual([true, false, true]);
  expect([outdated("mlp", { recording: "a" }, 1), outdated("pattern", { recording: "a" }, 1)]).toEqual([true, false]);
  expect([null, 1].map((compare) => outdated("before", { recording: "plain" }, compare))).toEqual([false, true]);
});

test("a comparison's cut waits for the scale that it is drawn with", () => {
  const { loaded, display } = after(getState(), batch(0, 3));
  const stream = { query: { layer: 1, against: "b" } } as Batch;
  const difference = { header: { recording: "a", shape: [2, 5, 3] }, data: new Float32Array(30) } as Batch;
  expect(cutOf(loaded, { stream }, 1, display)).toBeNull();
  expect(cutOf(loaded, { stream, difference }, 1, display)?.scale.units).toBe("B − A");
});

test("a generation that is seen to end cancelled is logged with the length that it reached", () => {
  setState({ steps: [{ job: { type: "run", id: "a", max_tokens: 40 } }] as State["steps"] });
  const last = batch(0, 5);
  Object.assign(last.header.info, { stop_reason: "cancelled", n_frames: 3 });
  showing("end", () => ({}))(last);
  expect(getState().steps[0].job).toMatchObject({ max_tokens: 3 });
  store.setState(initialState());
});
