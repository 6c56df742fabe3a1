/** Stopping the server's jobs. */

import { server } from "../state/sources";
import { getState } from "../state/store";
import { parts, workspaceNamed } from "../workspaces";
import { atFirst } from "./arguments";
import type { Command } from "./registry";

const NOTHING = "Nothing is running.";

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
    const { busy, status, workspace } = getState();
    if (which === "all") {
      for (const part of parts) part.stop?.();
      return (await server().jobs.cancel(null), "");
    }
    if (!which && workspaceNamed(workspace).stop?.()) return "";
    const id = (which ? null : busy?.recording) ?? status?.loading?.id;
    if (id) return (await server().jobs.cancel(id), "");
    return !which && parts.some((part) => part.stop?.()) ? "" : NOTHING;
  },
};
