/** Diff's keys. */

import type { Keys } from "../shell/workspaces";
import { answerOf, comparisonOf, exampleOf, scanOf, triggerOf } from "./state/select";

export const diffKeys: Keys = {
  meanings: [
    ["↑ ↓", "Go through the triggers"],
    ["← →", "Move the focus along the prompt"],
    ["U, K", "Mark the prompt on show to undo, or to keep"],
  ],
  lineFor(key, state) {
    if (state.diff.view !== "scan") return null;
    const [triggers, compared] = [scanOf(state)?.triggers ?? [], answerOf(state, "at")?.found.compared];
    const rank = triggers.findIndex((each) => each === triggerOf(state)) + 1;
    const last = (compared?.ids.length ?? 0) - 1;
    const position = comparisonOf(state)?.position ?? last;
    const lines: Record<string, string | false | null | undefined> = {
      ArrowUp: rank > 1 && `diff trigger ${rank - 1}`,
      ArrowDown: rank < triggers.length && `diff trigger ${rank + 1}`,
      ArrowLeft: compared && position > compared.first && `diff token ${position - 1}`,
      ArrowRight: position < last && `diff token ${position + 1}`,
      u: exampleOf(state) && "diff mark undo",
      k: exampleOf(state) && "diff mark keep",
    };
    return (Object.hasOwn(lines, key) && lines[key]) || null;
  },
};
