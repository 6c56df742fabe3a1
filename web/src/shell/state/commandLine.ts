/** A line for a shell that works on the current model, just as it was loaded. */

import type { State } from "./store";

const BY_HAND = "# No command loads this very model. Save it, and put its folder in place of MODEL.\n";

const shellWord = (word: string): string =>
  /^[\w./:,=@+-]+$/.test(word) ? word : `'${word.replaceAll("'", "'\\''")}'`;

export function commandLine(status: State["status"], verb: string, words: string[]): string {
  const held = status?.held.find(({ handle }) => handle === status.model?.fingerprint);
  const [model = "MODEL", ...options] = held?.command_words ?? [];
  return (held?.command_words ? "" : BY_HAND) + ["rikugan", verb, model, ...words, ...options].map(shellWord).join(" ");
}
