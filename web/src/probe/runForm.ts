/** A box of the form becomes a command when it is left. Running waits for that, so it never runs an older form. */

import { dispatch } from "../shell/commands";
import { runLine } from "./state/request";
import { methodOf } from "./state/select";
import { getState } from "../shell/state/store";
import { click } from "../shell/widgets/controls";

let committing: Promise<boolean> | null = null;

/** Resolves to whether the command was taken. */
export function commit(line: string): Promise<boolean> {
  const taken = dispatch(line, "click").then(({ ok }) => ok);
  committing = taken;
  // The press on Run that made the box lose its focus must still find a refusal here.
  void taken.then(() => setTimeout(() => committing === taken && (committing = null), 500));
  return taken;
}

export function runForm(): void {
  void (committing ?? Promise.resolve(true)).then((taken) => {
    const method = methodOf(getState());
    if (taken && method) click(runLine(method, getState()));
  });
}
