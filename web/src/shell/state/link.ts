/** The view in the address's fragment. It is view state only: opening a link never loads, runs or exports anything. */

import type { Unit } from "../../api/messages.generated";
import { type ChatLink, chatFields, readChatFields } from "../../chat/state/link";
import { displaySchema, viewSchema } from "./saved";
import { FRESH_WORK, type State, type Work, WORKSPACE_NAMES } from "./store";

export type Linked = Pick<Work, "workspace" | "view" | "display" | "selection" | "highlights"> & {
  recording: string | null;
  position: number | null;
  chat: ChatLink | null;
};

const unitText = ({ kind, layer, index, key }: Unit): string =>
  [kind, layer, index, key].join("-").replace(/(-0){1,2}$/, "");

function parseUnit(text: string): Unit[] {
  const found = /^(layer|head|neuron|expert|edge)(?:-(\d{1,7}))?(?:-(\d{1,7}))?(?:-(\d{1,7}))?$/.exec(text);
  const [layer = 0, index = 0, key = 0] = found?.slice(2).map((part) => Number(part ?? 0)) ?? [];
  return found ? [{ kind: found[1] as Unit["kind"], layer, index, key }] : [];
}

/** Only what differs from the defaults, so that links stay short. */
export function toLink(state: State): string {
  const { thresholds, ...display } = state.display;
  const fresh: Record<string, unknown> = { ...FRESH_WORK.view, ...FRESH_WORK.display };
  const fields: [string, unknown][] = [
    ["workspace", state.workspace === FRESH_WORK.workspace ? null : state.workspace],
    ...(state.workspace === "chat" ? chatFields(state) : []),
    ["recording", state.connection === "replay" ? null : state.loaded?.info.id],
    ["token", state.position],
    ...Object.entries({ ...state.view, ...display }).filter(([name, value]) => value !== fresh[name]),
    ...Object.entries(thresholds)
      .filter(([name, value]) => value !== FRESH_WORK.display.thresholds[name as keyof typeof thresholds])
      .map(([name, value]): [string, unknown] => [`threshold.${name}`, value]),
    ["select", state.selection && unitText(state.selection)],
    ["highlight", state.highlights.map(unitText).join("_") || null],
  ];
  const given = fields.filter(([, value]) => value !== null && value !== undefined);
  return new URLSearchParams(given.map(([name, value]) => [name, String(value)])).toString();
}

export function fromLink(fragment: string): Linked | null {
  const fields = new URLSearchParams(fragment.replace(/^#/, ""));
  if (!fields.size) return null;
  const value = (text: string) =>
    text === "true" || text === "false" ? text === "true" : /^[\d.e+-]+$/.test(text) ? Number(text) : text;
  const over = (defaults: object, prefix = "") =>
    Object.fromEntries(
      Object.entries(defaults).map(([name, fallback]) => {
        const text = fields.get(prefix + name);
        return [name, text === null ? fallback : value(text)];
      }),
    );
  const display = { ...over(FRESH_WORK.display), thresholds: over(FRESH_WORK.display.thresholds, "threshold.") };
  const token = fields.get("token") ?? "";
  return {
    workspace: WORKSPACE_NAMES.find((name) => name === fields.get("workspace")) ?? FRESH_WORK.workspace,
    chat: readChatFields(fields),
    view: viewSchema.safeParse(over(FRESH_WORK.view)).data ?? FRESH_WORK.view,
    display: displaySchema.safeParse(display).data ?? FRESH_WORK.display,
    selection: parseUnit(fields.get("select") ?? "")[0] ?? null,
    highlights: (fields.get("highlight") ?? "").split("_").flatMap(parseUnit),
    recording: fields.get("recording"),
    position: /^\d+$/.test(token) ? Number(token) : null,
  };
}
