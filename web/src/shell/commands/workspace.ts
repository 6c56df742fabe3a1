/** The command that turns from one workspace to another. */

import { getState, setState } from "../state/store";
import { workspaces } from "../workspaces";
import { atFirst } from "./arguments";
import type { Command } from "./registry";

export function workspaceCommand(): Command {
  const names = workspaces().map(({ name }) => name);
  return {
    name: "workspace",
    group: "Page",
    usage: `workspace [${names.join("|")}]`,
    summary: "Turn to another workspace. They share the model, and each keeps its place.",
    unlogged: true,
    complete: atFirst(names),
    run(args) {
      if (!args.left) return getState().workspace;
      const workspace = args.choice("a workspace", names);
      args.end();
      setState({ workspace, playing: false });
      return "";
    },
  };
}
