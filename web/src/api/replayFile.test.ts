import { readFileSync } from "node:fs";

import fc from "fast-check";
import { expect, test } from "vitest";

import { fromHalf, readReplay, REPLAY_ELEMENT } from "./replayFile";
import { Refusal } from "./source";

const json = readFileSync(new URL("../../../tests/data/format-1.replay.json", import.meta.url), "utf8").trim();
const html = `<!doctype html><script type="application/json" id="${REPLAY_ELEMENT}">${json}</script>`;
const SEEDED = { seed: 9, numRuns: 60 };

/** Null if it is refused by name. Any other failure is thrown. */
const opened = (text: string) =>
  readReplay(text, "a.html").catch((error: unknown) => {
    if (error instanceof Refusal && error.message.startsWith("a.html ")) return null;
    throw error;
  });

const pathsIn = (value: unknown, depth: number): string[][] =>
  depth && value && typeof value === "object"
    ? Object.entries(value).flatMap(([key, part]) => [[key], ...pathsIn(part, depth - 1).map((rest) => [key, ...rest])])
    : [];

test("a replay that is cut short anywhere is refused", async () => {
  expect((await opened(html))?.arrays).toEqual((await readReplay(json, "a.json")).arrays);
  const cutShort = fc.asyncProperty(fc.constantFrom(json, html), fc.nat(json.length - 1), async (text, length) => {
    expect(await opened(text.slice(0, length))).toBeNull();
  });
  await fc.assert(cutShort, SEEDED);
});

test("a changed character in an array never changes a value", async () => {
  const { arrays } = await readReplay(json, "a.json");
  const places = [...json.matchAll(/"data": ?"([^"]+)"/dg)].map((found) => found.indices[1]);
  const place = fc.constantFrom(...places).chain(([min, stop]) => fc.integer({ min, max: stop - 1 }));
  const altered = fc.asyncProperty(place, fc.constantFrom(..."Ab0+/= "), async (at, char) => {
    expect((await opened(json.slice(0, at) + char + json.slice(at + 1)))?.arrays ?? arrays).toEqual(arrays);
  });
  await fc.assert(altered, SEEDED);
});

test("whatever stands in a field's place, the replay opens or is refused by name", async () => {
  const path = fc.integer({ min: 1, max: 4 }).chain((depth) => fc.constantFrom(...pathsIn(JSON.parse(json), depth)));
  const misshapen = fc.asyncProperty(path, fc.option(fc.jsonValue(), { nil: undefined }), async (keys, value) => {
    const replay = JSON.parse(json);
    keys.slice(0, -1).reduce((part, key) => part[key], replay)[keys.at(-1)] = value;
    await opened(JSON.stringify(replay));
  });
  await fc.assert(misshapen, SEEDED);
});

test("float16 decodes exactly, special values included", () => {
  expect([0x3c00, 0xc000, 0x7bff, 0x0001, 0xfc00, 0x7e00].map(fromHalf)).toEqual([
    1,
    -2,
    65504,
    2 ** -24,
    -Infinity,
    NaN,
  ]);
});
