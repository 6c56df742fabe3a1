/** The why on show in the address. A link names a stored answer, so following it runs nothing. */

import type { State } from "../../shell/state/store";
import { partNamed } from "../names";
import { withQuestion } from "./asking";
import { askedOf, editsOf, isEdited, runOf, withWhy } from "./select";

const ID = /^[\w-]{1,80}$/;

export function whyFields(state: State): [string, unknown][] {
  const [asked, { node, view }] = [askedOf(state, runOf(state)?.origin), state.why];
  if (!asked?.id) return [];
  return [
    ["why", asked.id],
    ["why.of", isEdited(state, asked) ? asked.ask.recording : null],
    ["why.node", node && partNamed(node) ? node : null],
    ["why.view", view === "graph" ? view : null],
  ];
}

export function followWhyLink(state: State, fields: URLSearchParams): Partial<State> {
  const [run, id, of] = [runOf(state), fields.get("why") ?? "", fields.get("why.of")];
  if (!run || (fields.has("recording") && fields.get("recording") !== run.shown)) return {};
  if (!ID.test(id) || (of !== null && !ID.test(of)))
    return fields.has("token") && state.workspace === "explore" ? withWhy(state, { on: false }) : {};
  const question = { id, ask: { recording: of ?? run.shown }, origin: run.origin, edits: of ? null : editsOf(run) };
  const node = fields.get("why.node");
  return withWhy(withQuestion(state, question).changes, {
    node: node && partNamed(node) ? node : null,
    view: fields.get("why.view") === "graph" ? "graph" : "model",
  });
}
