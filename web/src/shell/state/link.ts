/** The view in the address's fragment. It is view state only: opening a link never loads, runs or exports anything. */

import { parts, workspaceNamed } from "../workspaces";
import type { State } from "./store";

export function toLink(state: State): string {
  const fields: [string, unknown][] = [
    ["workspace", state.workspace === workspaceNamed(null).name ? null : state.workspace],
    ["recording", state.connection === "replay" ? null : state.loaded?.info.id],
    ...parts.flatMap((part) => part.link?.write(state) ?? []),
  ];
  const given = fields.filter(([, value]) => value !== null && value !== undefined);
  return new URLSearchParams(given.map(([name, value]) => [name, String(value)])).toString();
}

export function fromLink(fragment: string): URLSearchParams | null {
  const fields = new URLSearchParams(fragment.replace(/^#/, ""));
  return fields.size ? fields : null;
}

export const linkedWorkspace = (link: URLSearchParams): string => workspaceNamed(link.get("workspace")).name;

/** The state with the link's view. */
export const withLink = (state: State, link: URLSearchParams): State =>
  parts.reduce((so, part) => ({ ...so, ...part.link?.follow(so, link) }), {
    ...state,
    workspace: linkedWorkspace(link),
  });
