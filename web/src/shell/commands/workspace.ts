/** The command that turns from one workspace to another. */

import { getState, setState, WORKSPACE_NAMES } from "../state/store";
import { atFirst } from "./arguments";
import type { Command } from "./registry";

export const workspaceCommands: Command[] = [
  {
    name: "workspace",
    group: "Page",
    usage: `workspace [${WORKSPACE_NAMES.join("|")}]`,
    summary: "Turn to another workspace. They share the model, and each keeps its place.",
    unlogged: true,
    complete: atFirst(WORKSPACE_NAMES),
    run(args) {
      if (!args.left) return getState().workspace;
      const workspace = args.choice("a workspace", WORKSPACE_NAMES);
      args.end();
      setState({ workspace, playing: false });
      return "";
    },
  },
];
