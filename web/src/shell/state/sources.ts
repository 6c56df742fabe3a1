/** The data source that the page is reading, and the models that it holds. */

import type { LiveSource } from "../../api/live";
import type { HeldEntry, ModelInfo } from "../../api/messages.generated";
import { forgetQueries } from "../../api/queries";
import { type DataSource, offering, Refusal } from "../../api/source";
import { getState, type State } from "./store";

export const NOTHING_OPEN = "Nothing is open. Drop a replay on the page, or connect to a server.";
export const noModel = (): Refusal => offering("No model is loaded. Load one first.", "Load GPT-2", "load gpt2");

let current: DataSource | null = null;
let live: LiveSource | null = null;

export function switchSource(next: DataSource, asServer: LiveSource | null): void {
  forgetQueries();
  current?.close();
  [current, live] = [next, asServer];
}

export function source(): DataSource {
  if (!current) throw new Refusal(NOTHING_OPEN);
  return current;
}

/** The server, for what a replay can't do. */
export function server(): LiveSource {
  const { connection, sourceProblem } = getState();
  if (connection === "refused") throw new Refusal(sourceProblem ?? "The server refused the connection.");
  if (!live)
    throw new Refusal("That needs a model, and this page has none. Start `rikugan serve`, then connect to it.");
  return live;
}

/** The server, with a model ready. */
export function serverWithModel(): LiveSource {
  const found = server();
  const { status, connection } = getState();
  if (connection === "open" && !status?.model) {
    const loading = status?.loading?.subject;
    throw loading ? new Refusal(`${loading} is still loading. Try again when it is ready.`) : noModel();
  }
  return found;
}

/** The current model, for work that is to start now. */
export function requireModel(): ModelInfo {
  serverWithModel();
  const { status, connection } = getState();
  if (!status?.model || connection !== "open")
    throw new Refusal("The server doesn't answer. Check that `rikugan serve` is running.", "Disconnected");
  return status.model;
}

export const shortName = (id: string): string => id.split("/").at(-1) ?? id;

/** The held model with this handle or id. Of several with the id, it is the current one or else the newest. */
export function heldAs({ status }: Pick<State, "status">, name: string | undefined): HeldEntry | undefined {
  const found = status?.held.filter(({ handle, model }) => name === handle || name === model.id) ?? [];
  return found.find(({ handle }) => handle === status?.model?.fingerprint) ?? found.at(-1);
}

/** Its id, or its handle if another held model has that id too. */
export const heldName = (held: HeldEntry[], { handle, model }: HeldEntry): string =>
  held.some((other) => other.handle !== handle && other.model.id === model.id) ? handle : model.id;

/** `what` is the work that needs the model, as in "That reply". */
export const notLoaded = (what: string, model: string): Refusal =>
  new Refusal(`${what} was made by ${model}, which isn't loaded. Load that model first.`, "NoModelError");
