import { expect, test } from "vitest";

import { parseAddress, socketUrl } from "./address";
import { fromHalf } from "./replayFile";
import { Assembler } from "./wire";

function chunksOf(id: number, shape: number[], values: Float32Array): ArrayBuffer[] {
  let json = JSON.stringify({ shape });
  json += " ".repeat((8 - ((4 + json.length) % 8)) % 8);
  const whole = new Uint8Array(4 + json.length + values.byteLength);
  new DataView(whole.buffer).setUint32(0, json.length, true);
  whole.set(new TextEncoder().encode(json), 4);
  whole.set(new Uint8Array(values.buffer), 4 + json.length);
  const size = 512 * 1024;
  const total = Math.ceil(whole.length / size);
  return Array.from({ length: total }, (_, index) => {
    const payload = whole.subarray(index * size, (index + 1) * size);
    const chunk = new Uint8Array(16 + payload.length);
    chunk.set(new Uint8Array(Uint32Array.of(id, index, total, index * size).buffer));
    chunk.set(payload, 16);
    return chunk.buffer;
  });
}

const values = Float32Array.from({ length: 300_000 }, (_, index) => index / 7);

test("a batch appears with its last chunk, whole", () => {
  const assembler = new Assembler();
  const results = chunksOf(1, [3, 100_000], values).map((chunk) => assembler.add(chunk));
  expect(results.slice(0, 2)).toEqual([null, null]);
  expect(results[2]?.data.every((value, index) => value === values[index])).toBe(true);
  expect([...(assembler.add(chunksOf(2, [1], Float32Array.of(5))[0])?.data ?? [])]).toEqual([5]);
});

test("a missing chunk or a wrong shape is an error, never a wrong picture", () => {
  const [first, , last] = chunksOf(1, [300_000], values);
  const assembler = new Assembler();
  assembler.add(first);
  expect(() => assembler.add(last)).toThrow("missing a chunk");
  expect(() => assembler.add(chunksOf(2, [2], Float32Array.of(1))[0])).toThrow("shape");
});

test.each([
  ["ws://box:8080", "ws://box:8080/ws"],
  ["wss://box/lab/ws", "wss://box/lab/ws"],
  ["localhost:9/?token=a%26b#level=2", "ws://localhost:9/ws?token=a%26b"],
])("the address %s has its socket at %s", (typed, socket) => expect(socketUrl(parseAddress(typed))).toBe(socket));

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
