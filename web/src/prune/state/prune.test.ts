import { describe, expect, test } from "vitest";

import "../../workspaces";
import type { Status, Step } from "../../api/messages.generated";
import { initialWork, parseWork } from "../../shell/state/saved";
import { getState, type State } from "../../shell/state/store";
import { planJson, shellCommand } from "./documents";
import { AGENT_ACTIONS, initialBench, reduce, replay } from "./reducer";
import { benchOf, keyOf, planOfRecording, planQuestion } from "./select";
import type { Action, Bench, Stamp, Subject } from "./types";
import { neededMeasurements } from "./needs";

const corpus = { source: "file:a b.txt", name: "a b.txt", window: 16, windows: 2, healWindows: 6 };
const SUBJECT: Subject = { id: "org/tiny", fingerprint: "f1", layers: 5, fixed: [], corpus };
const PERSON: Stamp = { actor: "person", input: "keyboard", time: 1 };
const AGENT: Stamp = { actor: "agent", input: "agent", time: 1 };

const remove = (...layers: number[]): Action[] =>
  layers.flatMap((layer): Action[] => [{ type: "hold", layer }, { type: "drop" }]);
const after = (actions: Action[], bench = initialBench(SUBJECT), stamp = PERSON): Bench =>
  actions.reduce((so, action) => reduce(so, action, stamp), bench);

function stateOf(bench: Bench, fingerprint = "f1", dtype = "float32"): State {
  return {
    ...getState(),
    status: {
      model: { id: "org/tiny", revision: null, fingerprint, dtype, n_layers: 5 },
      held: [{ handle: fingerprint, command_words: ["org/tiny", "--base", "my base"] }],
    } as Status,
    prunable: { fingerprint, problem: null, fixed: [], layer_parameters: [], export_folder: "" },
    prune: { ...initialWork().prune, benches: { f1: bench } },
  };
}

const reloaded = (bench: unknown): Bench | undefined =>
  parseWork(JSON.parse(JSON.stringify({ ...initialWork(), prune: { ...initialWork().prune, benches: { f1: bench } } })))
    ?.prune.benches.f1;

/** Every kind of action, valid or not, by a person or an agent. */
function* wander(seed: number): Generator<[before: Bench, now: Bench, stamp: Stamp]> {
  const next = (count: number) => (seed = (seed * 48271) % 2147483647) % count;
  let bench = initialBench(SUBJECT);
  for (let time = 0; time < 300; time++) {
    const [layer, stamp, before] = [next(6), { ...(next(4) ? PERSON : AGENT), time }, bench];
    const bare = [
      "drop",
      "drop",
      "cancel",
      "accept",
      "reset",
      "undo",
      "redo",
      "dismiss",
      "open_export",
      "close_export",
    ];
    const actions = [
      ...[...bare, "select", "select", "hold", "hold", "restore"].map((type) =>
        bare.includes(type) ? { type } : { type, layer },
      ),
      { type: "select", layer: null },
      { type: "propose", layers: [layer, next(5)], reason: "why" },
      { type: "heal", on: layer % 2 === 0 },
      { type: "corpus", corpus: { ...corpus, windows: layer + 1 } },
    ] as Action[];
    try {
      bench = reduce(Object.freeze(bench), actions[next(actions.length)] as Action, stamp);
    } catch (error) {
      expect(error).toHaveProperty("code");
    }
    yield [before, bench, stamp];
  }
}

describe("the reducer", () => {
  test("only a drop or an accepted proposal removes a layer", () => {
    expect(after([{ type: "hold", layer: 2 }, { type: "cancel" }]).plan.drop).toEqual([]);
    const proposed = after([...remove(3), { type: "propose", layers: [4, 1], reason: "" }]);
    expect(proposed.plan.drop).toEqual([3]);
    expect(after([{ type: "accept" }], proposed)).toMatchObject({ plan: { drop: [1, 3, 4] }, proposal: null });
    expect(after(remove(4), proposed).proposal?.layers).toEqual([1]);
  });

  test("undo and redo walk through removals, restorations and healing, and a new change ends redo", () => {
    const bench = after([...remove(3, 1), { type: "heal", on: true }, { type: "restore", layer: 3 }]);
    const back = after([{ type: "undo" }, { type: "undo" }], bench);
    expect(back.plan).toEqual({ drop: [1, 3], heal: false });
    expect(after([{ type: "redo" }, { type: "redo" }], back).plan).toEqual({ drop: [1], heal: true });
    expect(() => after([...remove(0), { type: "redo" }], back)).toThrow("nothing to redo");
  });

  test("it refuses the last layer, a fixed one, one that is gone and one that never was", () => {
    expect(() => after(remove(0, 1, 2, 3, 4))).toThrow("every layer");
    expect(() => after([...remove(0, 1), { type: "propose", layers: [2, 3, 4], reason: "" }])).toThrow("every layer");
    expect(() => after(remove(0), initialBench({ ...SUBJECT, fixed: [0] }))).toThrow("can't be removed");
    expect(() => after(remove(1, 1))).toThrow("in the tray already");
    for (const layer of [5, -1, 0.5, NaN]) expect(() => after(remove(layer))).toThrow("from 0 to 4");
  });

  test("whatever happens, a layer is left, an agent changes no plan, and the log replays to the same bench", () => {
    let commits = 0;
    for (let seed = 1; seed <= 4; seed++) {
      for (const [before, now, { actor, time }] of wander(seed * 7919)) {
        expect(now.plan.drop.length).toBeLessThan(SUBJECT.layers);
        expect(now.plan.drop).not.toContain(now.held?.layer);
        if (actor === "agent")
          for (const name of ["plan", "held", "corpus"] as const) expect(now[name]).toBe(before[name]);
        if (time % 20 === 0) expect([replay(SUBJECT, now.log), reloaded(now)]).toEqual([now, now]);
        commits += Number(now.plan !== before.plan);
      }
    }
    expect(commits).toBeGreaterThan(80);
  });

  test("an agent can't drop what a person holds, even under a person's name", () => {
    const held = after([{ type: "hold", layer: 1 }]);
    expect(AGENT_ACTIONS).toHaveLength(4);
    for (const stamp of [AGENT, { ...AGENT, actor: "person" as const }])
      expect(() => reduce(held, { type: "drop" }, stamp)).toThrow("An agent may only");
  });
});

describe("a reload", () => {
  test("believes the log and not the saved plan, and drops a log in which an agent commits", () => {
    const bench = after(remove(2));
    expect(reloaded({ ...bench, plan: { drop: [0, 1], heal: true } })?.plan).toEqual({ drop: [2], heal: false });
    expect(reloaded({ ...bench, log: bench.log.map((entry) => ({ ...entry, ...AGENT })) })).toBeUndefined();
  });

  test("puts back what a pointer was carrying", () => {
    const carried = after([{ type: "hold", layer: 1 }], undefined, { ...PERSON, input: "hand" });
    expect(reloaded(carried)).toMatchObject({ held: null, plan: { drop: [] } });
  });
});

describe("measurements", () => {
  const bench = after(remove(2));
  const key = (of: Bench, ...model: string[]) => keyOf(stateOf(of, ...model), planQuestion(of, "measure"));

  test("another plan, corpus, model or precision has another key, and another model has no plan", () => {
    const changes: Action[][] = [
      remove(1),
      [{ type: "heal", on: true }],
      [{ type: "corpus", corpus: { ...corpus, window: 8 } }],
    ];
    const keys = [
      ...changes.map((actions) => key(after(actions, bench))),
      key(bench, "f2"),
      key(bench, "f1", "float16"),
    ];
    expect(new Set([key(bench), ...keys]).size).toBe(6);
    expect(benchOf(stateOf(bench, "f2"))).toBeNull();
  });

  test("a held layer is measured ahead, so its job goes on after the drop and the old plan's stops", () => {
    const held = after([{ type: "hold", layer: 0 }], bench);
    const dropped = after([{ type: "drop" }], held);
    expect([...neededMeasurements(stateOf(held)).keys()]).toEqual(expect.arrayContaining([key(bench), key(dropped)]));
    expect([...neededMeasurements(stateOf(dropped)).keys()].slice(1)).toEqual([key(dropped)]);
  });

  test("healing reads the windows after those that are measured", () => {
    const { corpus: measured, plan } = planQuestion(after([{ type: "heal", on: true }], bench), "measure");
    expect([measured?.skip, measured?.windows, plan?.heal?.skip]).toEqual([undefined, 2, 2]);
  });
});

test("the exported plan doesn't depend on the time, and the command quotes its words", () => {
  const [early, late] = [1, 2e12].map((time) => stateOf(after(remove(3, 1), undefined, { ...PERSON, time })));
  expect(planJson(early as State)).toBe(planJson(late as State));
  expect(JSON.parse(planJson(early as State))).toMatchObject({ drop: [1, 3], keep: [0, 2, 4] });
  expect(shellCommand(early as State)).toMatch(/^rikugan prune org\/tiny --drop 1,3 .* --base 'my base'\n$/);
  expect(shellCommand(early as State, "it's $x")).toContain("--corpus 'a b.txt'");
  expect(shellCommand(early as State, "it's $x")).toContain("--out 'it'\\''s $x'");
});

test("a branch of a rerun has the plan of the run that it came from", () => {
  const jobs = [
    { type: "run", id: "a", plan: { drop: [1] } },
    { type: "run", id: "whole" },
    { type: "rerun", id: "b", recording: "a" },
    { type: "branch", id: "c", recording: "b" },
  ];
  const steps = jobs.map((job) => ({ job }) as Step);
  expect(["c", "whole", "unknown"].map((id) => planOfRecording(steps, id))).toEqual([{ drop: [1] }, null, null]);
});

test("the halves of a decoder's block go, and come back, together", () => {
  const cut = after(remove(2), initialBench({ ...SUBJECT, paired: [1, 3] }));
  expect(cut.plan.drop).toEqual([1, 2]);
  expect(after([{ type: "restore", layer: 1 }], cut).plan.drop).toEqual([]);
});

test("a distillation is a person's, and serves only the plan and the corpus that it began on", () => {
  const distill: Action = { type: "distill", tokens: 64 };
  const bench = after([...remove(1), distill]);
  const exported = (...actions: Action[]) => planQuestion(after(actions, bench), "export").distill?.tokens;
  expect([exported(), exported({ type: "stop_distill" }, distill)]).toEqual([64, 64]);
  expect(reloaded(bench)?.distill).toEqual(bench.distill);
  const others: Action[] = [{ type: "heal", on: true }, { type: "corpus", corpus }, { type: "stop_distill" }];
  for (const change of [remove(2), ...others.map((action) => [action])]) expect(exported(...change)).toBeUndefined();
  expect(() => after([distill], after(remove(1)), AGENT)).toThrow("for a person");
});
