/** A text that was picked or dropped becomes the corpus. */

import { uploadCorpus } from "./commands/corpora";
import { INPUT_OF } from "./commands/pruning";
import { lastActor } from "./input";
import { reportOpening } from "../shell/commands/files";

export function openCorpus(file: File | undefined): void {
  if (file) reportOpening(uploadCorpus(file, file.name, INPUT_OF[lastActor()]));
}

export function takeCorpus(file: File, onShow: boolean): boolean {
  const taken = onShow && !/\.html?$/i.test(file.name);
  if (taken) openCorpus(file);
  return taken;
}
