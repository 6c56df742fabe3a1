/** Opening a file of pairs that was picked or dropped. */

import type { ReactNode } from "react";

import { reportOpening } from "../shell/commands/files";
import { UnreadPairs } from "./commands/pairFiles";
import { loadPairs } from "./commands/pairs";

function openPairs(file: File | undefined): void {
  const shownInPanel = (error: unknown) => (error instanceof UnreadPairs ? "" : Promise.reject(error));
  if (file) reportOpening(loadPairs(file, file.name).catch(shownInPanel));
}

/** A replay can be JSON too, so a .json file is taken for pairs only in Probe. */
export function takePairs(file: File, onShow: boolean): boolean {
  const other = /\.html?$/i.test(file.name) || file.type.startsWith("image/");
  const taken = /\.(csv|tsv|jsonl|ndjson)$/i.test(file.name) || (onShow && !other);
  if (taken) openPairs(file);
  return taken;
}

export const PairsPicker = (): ReactNode => (
  <input
    id="pairs-picker"
    type="file"
    accept=".csv,.tsv,.txt,.json,.jsonl,.ndjson"
    hidden
    onChange={({ target }) => (openPairs(target.files?.[0]), (target.value = ""))}
  />
);
