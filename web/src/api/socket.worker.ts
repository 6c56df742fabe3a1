/** Owns the WebSocket, so that acknowledging and reassembling never wait for rendering. */

import type { Batch } from "./source";
import { Assembler } from "./wire";

export type ToWorker = { connect: string } | { send: string };
export type FromWorker =
  { kind: "open" } | { kind: "closed" } | { kind: "text"; text: string } | ({ kind: "batch" } & Batch);

let socket: WebSocket | null = null;

const post = (message: FromWorker, transfer: Transferable[] = []): void => self.postMessage(message, { transfer });

function connect(url: string): void {
  const assembler = new Assembler();
  const opened = (socket = new WebSocket(url));
  opened.binaryType = "arraybuffer";
  opened.onopen = () => post({ kind: "open" });
  opened.onclose = () => post({ kind: "closed" });
  opened.onmessage = ({ data }: MessageEvent<string | ArrayBuffer>) => {
    if (typeof data === "string") return post({ kind: "text", text: data });
    try {
      const batch = assembler.add(data);
      opened.send(data.slice(0, 4));
      if (batch) post({ kind: "batch", ...batch }, [batch.data.buffer]);
    } catch (error) {
      console.error(error);
      opened.close();
    }
  };
}

self.onmessage = ({ data }: MessageEvent<ToWorker>) => {
  if ("send" in data) {
    if (socket?.readyState === WebSocket.OPEN) socket.send(data.send);
    return;
  }
  try {
    connect(data.connect);
  } catch {
    post({ kind: "closed" });
  }
};
