/** A text that was picked or dropped becomes the corpus. */

import { uploadCorpus } from "./commands/corpora";
import { INPUT_OF } from "./commands/pruning";
import { print } from "../shell/commands/registry";
import { messageOf } from "../api/source";
import { setState } from "../shell/state/store";
import { lastActor } from "./input";

export function openCorpus(file: File | undefined): void {
  if (!file) return;
  setState({ notice: null });
  uploadCorpus(file, file.name, INPUT_OF[lastActor()]).then(
    (text) => print({ kind: "result", text }),
    (error: unknown) => setState({ notice: messageOf(error) }),
  );
}
