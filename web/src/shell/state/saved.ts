/** A tab's work as JSON, for reloads and for saved investigations. What comes back is checked before it is used. */

import type * as z from "zod/mini";

import { parts, workspaceNamed } from "../workspaces";
import { shellSaved, shellTransient, type State, type Work } from "./store";

const schemas = (): z.ZodMiniObject[] => [shellSaved, ...parts.map((part) => part.saved)];

export const workOf = (state: State): Work =>
  Object.fromEntries(
    schemas().flatMap(({ shape }) => Object.keys(shape).map((key) => [key, state[key as keyof Work]])),
  ) as unknown as Work;

/** Null if any part of it is damaged. */
export function parseWork(data: unknown): Work | null {
  const parsed = schemas().map((schema) => schema.safeParse(data));
  if (!parsed.every(({ success }) => success)) return null;
  const work = Object.assign({}, ...parsed.map((each) => each.data)) as Work;
  return { ...work, workspace: workspaceNamed(work.workspace).name };
}

export const initialWork = (): Work => parseWork({}) as Work;

/** The state before any source is open. */
export const initialState = (): Partial<State> =>
  Object.assign(initialWork(), shellTransient, ...parts.map((part) => part.transient)) as Partial<State>;

/** Browser storage, which a sandboxed frame or a full quota may refuse. The page works without it. */
export function storage(kind: "sessionStorage" | "localStorage", key: string) {
  return {
    read(): unknown {
      try {
        return JSON.parse(globalThis[kind].getItem(`rikugan.${key}`) ?? "null");
      } catch {
        return null;
      }
    },
    write(value: unknown): void {
      try {
        globalThis[kind].setItem(`rikugan.${key}`, JSON.stringify(value));
      } catch {
        // nothing is kept across this reload
      }
    },
  };
}
