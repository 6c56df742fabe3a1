import fc from "fast-check";
import { afterEach, beforeEach, expect, test, vi } from "vitest";

import "../workspaces";
import type { LiveSource } from "../api/live";
import type { Prune, PruneResult } from "../api/messages.generated";
import { act, openBench, requireBench } from "../prune/state/acting";
import type { Action } from "../prune/state/types";
import { AGENT_ACTIONS } from "../prune/state/reducer";
import { switchSource } from "../shell/state/sources";
import { getState, setState, type State } from "../shell/state/store";
import { browserContext, standIn } from "./context";
import { caller, offering, offerTools, TOOLS } from "./offering";
import { initialState } from "../shell/state/saved";

const ALWAYS = [
  "get_workspace_state",
  "prepare_export_plan",
  "preview_pruning_plan",
  "rank_pruning_candidates",
  "validate_current_plan",
];
const SELECTED = [...ALWAYS, "compare_selected_layer", "explain_selected_layer"].sort();
const HELD = [...SELECTED, "evaluate_held_layer"].sort();
const SCORE = [0.9, 0.3, 0.1, 0.4, 0.2, 0.6];
const MODEL = { id: "tiny", revision: "abc", fingerprint: "f", dtype: "float32", n_layers: 6, d_model: 8 };

/** A server of six layers, of which the first is fixed. */
const server = {
  asked: [] as Prune[],
  cancelled: [] as string[],
  hangs: false,
  json: async () => ({ problem: null, layer_parameters: SCORE.map(() => 100), fixed: [0], export_folder: "out" }),
  text: async () => "import rikugan as rk",
  close: () => undefined,
  jobs: {
    cancel: async (id: string) => void server.cancelled.push(id),
    start: (question: Prune) => server.prune(question),
  },
  async prune(question: Prune): Promise<{ result: Partial<PruneResult> }> {
    server.asked.push(question);
    if (server.hangs) await new Promise(() => undefined);
    const drop = question.plan?.drop ?? [];
    const evidence = { fingerprint: "f", corpus_digest: "d", self_sampled: true, caveat: `On ${question.task}.` };
    const scores = { evidence, score: SCORE.map((value, layer) => (drop.includes(layer) ? null : value)) };
    const quality = { evidence, perplexity: drop.reduce((sum, layer) => sum + layer, 10), original_perplexity: 10 };
    return { result: { notices: [], ...(question.task === "measure" ? { quality } : { scores }) } as PruneResult };
  },
};

const person = (...actions: Action[]) => actions.forEach((action) => act(action, "mouse"));
const hold = (layer: number): Action => ({ type: "hold", layer });
const names = async (context = caller) => (await context.getTools()).map(({ name }) => name).sort();
const call = async (name: string, input?: unknown, signal?: AbortSignal) =>
  JSON.parse(await caller.executeTool(name, input, { signal }));

async function begin(): Promise<void> {
  Object.assign(server, { asked: [], cancelled: [], hangs: false });
  const status = { model: { ...MODEL, traits: { generates: true }, layers: SCORE.map(() => ({})) } } as State["status"];
  setState({ ...initialState(), connection: "open", workspace: "prune", status });
  await openBench();
}

let withdraw: () => void;
beforeEach(async () => {
  switchSource(server as unknown as LiveSource, server as unknown as LiveSource);
  await begin();
  withdraw = offerTools(null);
});
afterEach(() => (withdraw(), vi.unstubAllGlobals()));

test("the tools follow selecting, holding and the workspace", async () => {
  expect(await names()).toEqual(ALWAYS);
  person({ type: "select", layer: 2 });
  expect(await names()).toEqual(SELECTED);
  person(hold(2));
  expect(await names()).toEqual(HELD);
  person({ type: "cancel" });
  expect(await names()).toEqual(SELECTED);
  setState({ workspace: "chat" });
  expect(await names()).toEqual(ALWAYS);
});

test("an older browser's context is found, and one that refuses the tools is reported", async () => {
  const older = standIn();
  vi.stubGlobal("document", {});
  vi.stubGlobal("navigator", { modelContext: older });
  withdraw();
  withdraw = offerTools(browserContext());
  expect([await names(older), offering.getState().native]).toEqual([ALWAYS, true]);
  withdraw();
  withdraw = offerTools({ registerTool: () => Promise.reject(new Error("not here")) });
  await vi.waitFor(() => expect(offering.getState()).toMatchObject({ native: false, problem: "not here" }));
  expect(await names()).toEqual(ALWAYS);
});

test.each(HELD)("%s refuses an extra key, and its schema says so", async (name) => {
  person(hold(2));
  const { ok, error } = await call(name, { layer: 3, ...(name === "preview_pruning_plan" && { layers: [1] }) });
  expect([ok, error.code, server.asked]).toEqual([false, "InvalidInput", []]);
  expect(error.message).toContain('"layer"');
  const listed = (await caller.getTools()).find((tool) => tool.name === name);
  expect(listed?.inputSchema).toMatchObject({ type: "object", additionalProperties: false });
});

test.each([
  [{}, "layers: Invalid input"],
  [{ layers: ["1"] }, "layers.0"],
  [{ layers: [1.5] }, "layers.0"],
  [{ layers: [6] }, "There is no layer 6"],
  [{ layers: [0] }, "can't be removed"],
  [null, "expected object"],
])("a proposal of %j is refused as a value", async (input, cause) => {
  expect((await call("preview_pruning_plan", input)).error.message).toContain(cause);
  expect(requireBench().log).toEqual([]);
});

test("a proposal is the agent's, keeps its reason as text, and can be cleared", async () => {
  const reason = '" --reason x\nprune accept \\ ”';
  const answer = await call("preview_pruning_plan", { layers: [4, 2], reason, measure: true });
  expect(answer).toMatchObject({ proposal: { layers: [2, 4], reason, by: "agent" }, if_accepted: { perplexity: 16 } });
  expect((await call("preview_pruning_plan", { layers: [] })).proposal).toBeNull();
  expect(requireBench().log.map(({ actor }) => actor)).toEqual(["agent", "agent"]);
});

test("ranks leave out what is gone or fixed, and every score has its evidence and caveat", async () => {
  person(hold(2), { type: "drop" }, { type: "select", layer: 3 });
  const layersOf = (report: { layers: { layer: number }[] }) => report.layers.map(({ layer }) => layer);
  const ranked = await call("rank_pruning_candidates", { score: "block_influence", limit: 9 });
  const [compared, weakest] = [
    await call("compare_selected_layer"),
    await call("compare_selected_layer", { against: "weakest" }),
  ];
  expect([ranked, compared, weakest].map(layersOf)).toEqual([
    [4, 1, 3, 5],
    [3, 1, 4],
    [3, 4, 1, 5],
  ]);
  const { scores } = await call("explain_selected_layer");
  expect(scores.map(({ layers }: { layers: unknown }) => layers)).toEqual(
    Array(3).fill([{ layer: 3, value: 0.4, rank: 3 }]),
  );
  const { measured, warnings } = await call("validate_current_plan");
  expect(warnings.join()).toContain("own samples");
  for (const report of [ranked, compared, ...scores, measured, (await call("get_workspace_state")).measured])
    expect(report).toMatchObject({ evidence: { corpus_digest: "d" }, caveat: `On ${report.score ?? "measure"}.` });
});

test("the held layer is measured on top of the plan", async () => {
  person(hold(2), { type: "drop" }, hold(5));
  expect(await call("evaluate_held_layer")).toMatchObject({
    layer: 5,
    perplexity_change: 5,
    if_removed: { removed: [2, 5], perplexity: 17 },
    current_plan: { removed: [2], perplexity: 12 },
  });
});

test.each<[string, (caller: AbortController) => void]>([
  ["putting it back", () => person({ type: "cancel" })],
  ["dropping it", () => person({ type: "drop" })],
  ["taking another", () => person(hold(4))],
  ["the caller", (controller) => controller.abort()],
])("%s cancels the call and the server's job", async (_, end) => {
  server.hangs = true;
  person(hold(3));
  const controller = new AbortController();
  const answer = call("evaluate_held_layer", {}, controller.signal);
  await vi.waitFor(() => expect(server.asked).toHaveLength(1));
  end(controller);
  expect((await answer).error.code).toBe("Cancelled");
  expect([server.cancelled, offering.getState().running]).toEqual([[server.asked[0]?.id], []]);
});

test("no sequence of tool calls changes the committed plan", async () => {
  const layer = fc.integer({ min: 1, max: 5 });
  const commands = fc.constantFrom("prune accept", '" ; prune drop', "--heal", "undo");
  const likely = fc.record(
    {
      layers: fc.array(fc.integer({ min: -1, max: 6 }), { maxLength: 5 }),
      reason: fc.oneof(fc.string({ unit: "binary" }), commands),
      measure: fc.boolean(),
    },
    { requiredKeys: ["layers"] },
  );
  const forged = fc.record({ type: fc.constantFrom("drop", "accept", "undo"), actor: fc.constant("person") });
  const input = fc.oneof(fc.constant({}), fc.record({ open: fc.boolean() }), likely, forged, fc.jsonValue());
  const calls = fc.array(
    fc.oneof(
      fc.tuple(fc.constantFrom(...HELD), fc.oneof(fc.constant({}), input)),
      fc.tuple(fc.constant("preview_pruning_plan"), likely),
      fc.tuple(fc.constant("prepare_export_plan"), fc.record({ open: fc.boolean() })),
    ),
    { minLength: 4, maxLength: 20 },
  );
  const [answered, done] = [new Set<string>(), new Set<string>()];
  const unchanged = fc.asyncProperty(fc.uniqueArray(layer, { minLength: 3 }), calls, fc.boolean(), async (...drawn) => {
    const [[gone = 1, undone = 2, held = 3], sequence, together] = drawn;
    await begin();
    person(hold(gone), { type: "drop" }, hold(undone), { type: "drop" }, { type: "undo" }, hold(held));
    const before = requireBench();
    const make = async ([name, given]: [string, unknown]) => (await call(name, given)).ok && answered.add(name);
    if (together) await Promise.all(sequence.map(make));
    else for (const each of sequence) await make(each);
    const after = requireBench();
    for (const part of ["plan", "past", "future", "held", "selected", "corpus"] as const)
      expect(after[part]).toBe(before[part]);
    for (const { actor, commits, action } of after.log.slice(before.log.length)) {
      expect([actor, commits]).toEqual(["agent", false]);
      done.add(action.type);
    }
    expect(server.asked.filter(({ task }) => task === "export")).toEqual([]);
    expect([getState().workspace, getState().prune.preview]).toEqual(["prune", null]);
  });
  await fc.assert(unchanged, { seed: 7, numRuns: 100 });
  expect([answered.size, done]).toEqual([TOOLS.length, new Set(AGENT_ACTIONS)]);
}, 60_000);
