import { beforeEach, expect, test } from "vitest";

import "../workspaces";
import type { ComparedPrompt, JobStatus } from "../api/messages.generated";
import { Mark } from "../charts/scale";
import { dispatch } from "../shell/commands";
import { initialState, parseWork, workOf } from "../shell/state/saved";
import { getState, setState } from "../shell/state/store";
import { driftOf, driftPicture } from "./scene/driftPicture";
import { endingOf, file } from "./state/asking";
import { withComparison, withMarks, withPair } from "./state/reducers";
import { answerOf, comparisonOf, keyOf, questionOf } from "./state/select";
import type { Comparison, Done } from "./state/types";
import { contrast } from "./wording";

const model = (handle: string, name = handle) => ({ handle, name, derived: null });
const [base, tuned] = [model("b"), model("t")];
const example = (text: string) => ({ prompt: text, text, window: null });
const shown = () => comparisonOf(getState()) as Comparison;
const pair = (a = base, b = tuned) => setState((state) => withPair(state, a, b, 32));
const mark = (purpose: "undo" | "keep", ...texts: string[]) =>
  setState((state) => withComparison(state, shown(), (now) => withMarks(now, purpose, texts.map(example))));

beforeEach(() => {
  setState(initialState());
  pair();
});

test("an answer is shown only for the two models that it is of, in their order", () => {
  const answer = { state: "done", id: "a" } as Done;
  file(keyOf(questionOf(getState(), "scan") ?? { task: "scan" }), answer);
  for (const [a, b] of [
    [tuned, base],
    [base, model("changed", "t")],
  ]) {
    pair(a, b);
    expect(answerOf(getState(), "scan")).toBeNull();
  }
  pair();
  expect(answerOf(getState(), "scan")).toBe(answer);
});

test("a stored result that names other models is refused", () => {
  const status = {
    id: "a",
    state: "complete",
    result: { task: "scan", base, tuned, data: null },
  } as unknown as JobStatus;
  expect(endingOf(status, { base: "b", model: "t" }).state).toBe("done");
  expect(() => endingOf(status, { base: "t", model: "b" })).toThrow("other models");
});

test("marks go to a later version of the same models, and not to a swapped pair", () => {
  mark("undo", "a", "b");
  mark("keep", "b");
  expect([shown().undo, shown().keep]).toEqual([[example("a")], [example("b")]]);
  pair(base, model("changed", "t"));
  expect(shown().undo).toEqual([example("a")]);
  pair(tuned, base);
  expect(shown().undo).toEqual([]);
});

test("the work comes back from its JSON", () => {
  mark("undo", "<b>a</b>");
  expect(parseWork(JSON.parse(JSON.stringify(workOf(getState()))))?.diff).toEqual(getState().diff);
  expect(shown().text.window).toBe(32);
});

test("an agent can't mark, repair, try or export", async () => {
  for (const line of [
    'diff mark undo "a"',
    "diff undo",
    "diff bake",
    'diff correct "a" "b"',
    "diff try",
    "diff export",
  ])
    expect((await dispatch(line, "agent")).text).toContain("An agent may only");
  expect(shown().undo).toEqual([]);
});

test("each cell of the model reads its own layer, head and token", () => {
  const tensor = (...shape: number[]) => {
    const values = Float32Array.from({ length: shape.reduce((a, b) => a * b) }, (_, at) => (at === 1 ? NaN : at));
    return { axes: [], shape, data: btoa(String.fromCharCode(...new Uint8Array(values.buffer))) };
  };
  const drift = { drift: tensor(2, 3), attn_drift: tensor(2, 3), mlp_drift: tensor(2, 3), head_drift: tensor(2, 4, 3) };
  const compared = { tokens: [..."abcde"], first: 2, sinks: [2], drift } as unknown as ComparedPrompt;
  const [tokens, heads] = driftPicture(driftOf(compared, "blocks", getState().display), 4, 40).sheets;
  expect(tokens?.hit(1, 3)).toMatchObject({ title: "blocks.1.hook_mlp_out", position: 3 });
  expect(tokens?.hit(1, 3)?.lines[1]).toMatch(/^drift 4 /);
  expect([tokens?.hit(1, 0), tokens?.cells.rgba[7]]).toEqual([null, Mark.none]);
  expect(heads?.hit(2, 1)).toMatchObject({
    title: "head 1.2",
    lines: ["token 4  e", expect.stringMatching(/^drift 20 /)],
  });
});

test("where both models have the same first choice, a trigger shows the token that was raised", () => {
  const said = (id: number, token: string, prob: number) => ({ id, token, prob });
  const raised = { id: 3, token: "z", base: 0.01, tuned: 0.4 };
  const at = { window: 0, position: 0, text: "", kl: 1, base: said(1, "a", 0.9), raised };
  expect(contrast({ ...at, tuned: said(1, "a", 0.5) })).toBe("z 1.00% → 40.0%");
  expect(contrast({ ...at, tuned: said(2, "b", 0.5) })).toBe("a 90.0% → b 50.0%");
});
