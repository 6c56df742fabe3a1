/** Stopping the server's jobs. */

import { server } from "../state/sources";
import { getState } from "../state/store";
import { parts, workspaceNamed } from "../workspaces";
import { atFirst } from "./arguments";
import type { Command } from "./registry";

/** Returns whether there was anything to stop. */
function stop(which: "load" | "all" | null): boolean {
  const { busy, status, workspace } = getState();
  if (which === "all") {
    for (const part of parts) part.stop?.();
    void server().jobs.cancel(null);
    return true;
  }
  if (!which && workspaceNamed(workspace).stop?.()) return true;
  const id = (which ? null : busy?.recording) ?? status?.loading?.id;
  if (id) void server().jobs.cancel(id);
  return id !== undefined || (!which && parts.some((part) => part.stop?.()));
}

export const cancelCommand: Command = {
  name: "cancel",
  group: "Model",
  usage: "cancel [load|all]",
  summary:
    "Stop the generation, method or download under way: first what this workspace shows. With `all`, stop every job of the server. What there is so far is kept.",
  immediate: true,
  complete: atFirst(["load", "all"]),
  async run(args) {
    const which = args.left ? args.choice("what to stop", ["load", "all"]) : null;
    args.end();
    if (!stop(which)) return "Nothing is running.";
    await server().jobs.lastCancel;
    return "";
  },
};
