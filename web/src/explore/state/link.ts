/** Explore's view in the address. */

import type { Unit } from "../../api/messages.generated";
import type { State } from "../../shell/state/store";
import { fitTo } from "./reducers";
import { saved } from "./types";

const INITIAL = saved.parse({});

const unitText = ({ kind, layer, index, key }: Unit): string =>
  [kind, layer, index, key].join("-").replace(/(-0){1,2}$/, "");

function parseUnit(text: string): Unit[] {
  const found = /^(layer|head|neuron|expert|edge)(?:-(\d{1,7}))?(?:-(\d{1,7}))?(?:-(\d{1,7}))?$/.exec(text);
  const [layer = 0, index = 0, key = 0] = found?.slice(2).map((part) => Number(part ?? 0)) ?? [];
  return found ? [{ kind: found[1] as Unit["kind"], layer, index, key }] : [];
}

/** Only what differs from the defaults, so that links stay short. */
export function viewFields(state: State): [string, unknown][] {
  const { thresholds, ...display } = state.display;
  const changed = (values: object, initial: object, prefix = "") =>
    Object.entries(values)
      .filter(([name, value]) => value !== initial[name as keyof typeof initial])
      .map(([name, value]): [string, unknown] => [prefix + name, value]);
  return [
    ["token", state.position],
    ...changed(state.view, INITIAL.view),
    ...changed(display, INITIAL.display),
    ...changed(thresholds, INITIAL.display.thresholds, "threshold."),
    ["select", state.selection && unitText(state.selection)],
    ["highlight", state.highlights.map(unitText).join("_") || null],
  ];
}

export function followViewLink(state: State, fields: URLSearchParams): Partial<State> {
  const value = (text: string) =>
    text === "true" || text === "false" ? text === "true" : /^[\d.e+-]+$/.test(text) ? Number(text) : text;
  const given = (initial: object, prefix = "") =>
    Object.fromEntries(
      Object.keys(initial).flatMap((name) => fields.getAll(prefix + name).map((text) => [name, value(text)])),
    );
  const display = { ...given(INITIAL.display), thresholds: given(INITIAL.display.thresholds, "threshold.") };
  const linked = {
    view: saved.shape.view.safeParse(given(INITIAL.view)).data ?? INITIAL.view,
    display: saved.shape.display.safeParse(display).data ?? INITIAL.display,
    selection: parseUnit(fields.get("select") ?? "")[0] ?? null,
    highlights: (fields.get("highlight") ?? "").split("_").flatMap(parseUnit),
    flights: state.flights + 1,
  };
  const [info, token] = [state.loaded?.info, fields.get("token") ?? ""];
  if (!info) return linked;
  const position = /^\d+$/.test(token) && Number(token) < info.n_positions ? Number(token) : state.position;
  return { ...linked, ...fitTo({ ...state, ...linked }, info.model, info.n_positions), position };
}
