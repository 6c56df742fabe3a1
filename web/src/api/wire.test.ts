import fc from "fast-check";
import { expect, test } from "vitest";

import { asNamedBy, parseAddress, socketUrl } from "./address";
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

const FULL_CHUNK = (512 * 1024) / 4;
/** Empty, small, and within a few values of filling a chunk exactly. */
const sizes = fc.tuple(fc.nat(2), fc.integer({ min: -12, max: 4 })).map(([n, by]) => Math.max(0, n * FULL_CHUNK + by));
const bytesOf = (data: Float32Array) => Buffer.from(data.buffer, data.byteOffset, data.byteLength);

test("batches of any size come out as they went in, one after another", () => {
  const roundTrip = fc.property(fc.array(sizes, { minLength: 1, maxLength: 3 }), (counts) => {
    const assembler = new Assembler();
    return counts.every((count, id) => {
      const sent = values.slice(id, id + count);
      const results = chunksOf(id, [count], sent).map((chunk) => assembler.add(chunk));
      const batch = results.pop();
      return results.every((early) => early === null) && bytesOf(batch.data).equals(bytesOf(sent));
    });
  });
  fc.assert(roundTrip, { seed: 9, numRuns: 60 });
});

test("chunks that are lost, repeated, mixed or cut short never make a wrong batch", () => {
  const sent = [values.slice(0, FULL_CHUNK + 8), values.slice(1, FULL_CHUNK + 9)];
  const chunks = sent.flatMap((data, id) => chunksOf(id, [data.length], data));
  const arrival = fc.tuple(fc.nat(chunks.length - 1), fc.constantFrom(0, 0, 1, 4, 64));
  const neverWrong = fc.property(fc.array(arrival, { maxLength: 6 }), (arrivals) => {
    const assembler = new Assembler();
    return arrivals.every(([index, cut]) => {
      let batch;
      try {
        batch = assembler.add(chunks[index].slice(0, chunks[index].byteLength - cut));
      } catch {
        return true;
      }
      return !batch || sent.some((data) => bytesOf(data).equals(bytesOf(batch.data)));
    });
  });
  fc.assert(neverWrong, { seed: 9, numRuns: 300 });
});

test.each([
  ["ws://box:8080", "ws://box:8080/ws"],
  ["wss://box/lab/ws", "wss://box/lab/ws"],
  ["localhost:9/?token=a%26b#level=2", "ws://localhost:9/ws?token=a%26b"],
])("the address %s has its socket at %s", (typed, socket) => expect(socketUrl(parseAddress(typed))).toBe(socket));

test.each([
  ["http://localhost:8080", "http://localhost:8080/"],
  ["http://localhost:9000", "http://127.0.0.1:8080/"],
  ["https://example.org", "http://127.0.0.1:8080/"],
  ["null", "http://127.0.0.1:8080/"],
])("a page from %s reaches the printed address as %s", (origin, base) => {
  expect(asNamedBy(origin, parseAddress("http://127.0.0.1:8080/?token=t"))).toEqual({ base, token: "t" });
});
