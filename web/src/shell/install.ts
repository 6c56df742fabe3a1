import { registerCommands } from "./commands";
import { initialState } from "./state/saved";
import { setState } from "./state/store";
import { type Part, parts } from "./workspaces";

/** Give the page its parts, with their state and commands. Tabs stand in this order, and the page opens on the first. */
export function install(...added: Part[]): void {
  parts.push(...added);
  setState(initialState());
  registerCommands();
}
