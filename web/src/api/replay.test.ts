import { readFileSync } from "node:fs";

import { expect, test } from "vitest";

import { ReplaySource } from "./replay";
import { readReplay } from "./replayFile";

const open = async (version: number) => {
  const file = new URL(`../../../tests/data/format-${version}.replay.json`, import.meta.url);
  return new ReplaySource(await readReplay(readFileSync(file, "utf8"), "a.json"));
};
const recording = "replay";

test("a replay answers the question that it holds, and names it when asked another", async () => {
  const source = await open(2);
  const { id, report, state } = await source.why({ recording, position: 3 });
  expect([id, state, report.question.position]).toEqual(["why-1", "complete", 3]);
  expect((await source.why({ recording, position: 3, target: report.question.target_ids })).id).toBe(id);
  const part = report.heads[0].part;
  for (const other of [{ position: 2 }, { position: null }, { against: [1] }, { target: [1] }, { part }])
    await expect(source.why({ recording, position: 3, ...other })).rejects.toThrow(/explains only .* after token 3/);
});

test("a replay of version 1 holds no why, and says so", async () => {
  const source = await open(1);
  expect(source.heldWhys).toEqual([]);
  await expect(source.why({ recording })).rejects.toMatchObject({ code: "NotInReplay" });
});

test("its views have the scores that the report lists, and none at position 0 or past the prediction", async () => {
  const source = await open(2);
  const { id: why, report } = await source.followWhy("why-1");
  const view = async (name, more) => (await source.view({ recording, why, view: name, layer: 0, ...more })).data;
  expect(Math.min(report.heads.length, report.neurons.length)).toBeGreaterThan(0);
  for (const { part, score } of report.heads)
    expect((await view("heads", { start: part.position }))[part.index]).toBeCloseTo(score, 5);
  for (const { part, score } of report.neurons) {
    const parts = await view("neurons", { position: part.position });
    expect(parts[(2 * parts.length) / 3 + part.index]).toBeCloseTo(score, 5);
  }
  for (const start of [0, 4])
    expect(new Set(await view("mlp", { start, stop: start + 1 }))).toEqual(new Set([-Infinity]));
  const { part, story } = report.diagram.nodes.find((node) => node.story);
  const read = story.read.find(({ position }) => position > 0);
  const sources = await view("sources", { head: part.index, position: part.position });
  expect(sources[sources.length / 2 + read.position]).toBeCloseTo(read.score, 5);
  expect(sources[sources.length / 2]).toBe(-Infinity);
});
