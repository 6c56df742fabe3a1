/** Prune's controls say which input worked them, since the provenance records it. */

import type { ReactNode } from "react";

import { dispatch } from "../shell/commands";
import type { Actor } from "../shell/state/store";
import { Action, type ActionProps } from "../shell/widgets/controls";

let last: Actor = "click";

export const actorOf = ({ pointerType }: { pointerType: string }): Actor =>
  pointerType === "touch" ? "touch" : "click";

export function watchActor(): void {
  addEventListener("pointerdown", (event) => (last = actorOf(event)), true);
  addEventListener("keydown", () => (last = "key"), true);
}

export const lastActor = (): Actor => last;
export const perform = (line: string): void => void dispatch(line, last);

export const Do = (props: ActionProps): ReactNode => <Action {...props} perform={perform} />;
