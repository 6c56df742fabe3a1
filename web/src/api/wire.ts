/** Chunks back into batches. The format is in docs/protocol.md. */

import type { BatchHeader } from "./messages.generated";
import type { Batch } from "./source";

const CHUNK_HEADER = 16;
const CHUNK_BYTES = 512 * 1024;

export class Assembler {
  private bytes: Uint8Array<ArrayBuffer> | null = null;
  private id = 0;
  private next = 0;
  private filled = 0;

  /** The whole batch once its last chunk is in. The server sends one batch at a time, in order. */
  add(chunk: ArrayBuffer): Batch | null {
    if (chunk.byteLength < CHUNK_HEADER) throw new Error("A chunk is shorter than its header.");
    const [id = 0, index = 0, total = 0, offset = 0] = new Uint32Array(chunk, 0, 4);
    const payload = new Uint8Array(chunk, CHUNK_HEADER);
    if (index === 0) {
      this.bytes = new Uint8Array(total === 1 ? payload.length : total * CHUNK_BYTES);
      this.id = id;
      this.next = this.filled = 0;
    }
    if (!this.bytes || id !== this.id || index !== this.next || offset !== this.filled)
      throw new Error(`Batch ${id} is missing a chunk.`);
    this.bytes.set(payload, offset);
    this.filled += payload.length;
    if (++this.next < total) return null;
    const { buffer } = this.bytes;
    this.bytes = null;
    return decode(buffer, this.filled);
  }
}

function decode(buffer: ArrayBuffer, length: number): Batch {
  const headerLength = new DataView(buffer).getUint32(0, true);
  const header = JSON.parse(new TextDecoder().decode(new Uint8Array(buffer, 4, headerLength))) as BatchHeader;
  const count = header.shape.reduce((product, size) => product * size, 1);
  if (4 + headerLength + 4 * count !== length) throw new Error("A batch's size doesn't match its shape.");
  return { header, data: new Float32Array(buffer, 4 + headerLength, count) };
}
