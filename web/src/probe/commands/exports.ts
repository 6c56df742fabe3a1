/** Probe's forms of the command `export`. */

import { Refusal } from "../../api/source";
import { fetchAndDownload, fileName } from "../../shell/commands/files";
import type { Exporter } from "../../shell/workspaces";
import { viewOf } from "../results/download";
import { type Shown, shownOf } from "../state/select";
import { requireShown } from "./results";

const PICTURES = ["png", "svg"];

/** The query for what is on show. `name` is another of the result's figures or tensors, which keeps the example. */
function queryFor(route: string, { result, sheet, entry }: Shown, name: string | null): Record<string, string> {
  const { figure, quantity, tensor, example, edges } = viewOf(result, sheet, entry.look);
  const own = route === "figure" ? figure : tensor;
  const chosen = typeof example === "number" ? example : null;
  const byExample = result.tensors[name ?? ""]?.axes.includes("example") ?? route === "figure";
  const asked =
    name === null || (route === "figure" && name === own)
      ? { name: own, example: route === "figure" ? chosen : example, edges, ...(route === "figure" && { quantity }) }
      : { name, example: byExample ? chosen : null };
  const given = Object.entries(asked).filter(([, value]) => value !== null && value !== undefined);
  return Object.fromEntries(given.map(([key, value]) => [key, String(value)]));
}

/** From the server, which has all of the result. */
async function exportResult(route: string, format: string, name: string | null): Promise<string> {
  const shown = await requireShown();
  const { entry } = shown;
  if (entry.ending !== "done")
    throw new Refusal(`Result ${entry.number} is incomplete. Let it finish, or use \`result again\`.`);
  const { id, method } = entry.request;
  const asked = route === "file" ? {} : queryFor(route, shown, name);
  const example = asked.example && asked.example !== "mean" && `example-${asked.example}`;
  const parts = [entry.model, method, String(entry.number), name, example, asked.edges && `${asked.edges}-edges`];
  const file = `${parts.flatMap((part) => (part ? fileName(part) : [])).join("-")}.${format}`;
  const query = new URLSearchParams({ ...asked, ...(route === "figure" && { format }) });
  return fetchAndDownload("GET", `probe/${id}/${route}?${query}`, file);
}

export const probeExporters: Exporter[] = [
  {
    name: "figure",
    usage: "[<name>] [png|svg]",
    complete: (typed, state) => [...(typed.length ? [] : (shownOf(state)?.result.figures ?? [])), ...PICTURES],
    run(args) {
      const name = args.left && !PICTURES.includes(args.peek()?.text ?? "") ? args.next("a figure") : null;
      const format = args.left ? args.choice("a format", PICTURES) : "png";
      args.end();
      return exportResult("figure", format, name);
    },
  },
  {
    name: "table",
    usage: "[<tensor>]",
    complete: (_, state) => Object.keys(shownOf(state)?.result.tensors ?? {}),
    run(args) {
      const name = args.left ? args.next("a tensor") : null;
      args.end();
      return exportResult("table", "csv", name);
    },
  },
  { name: "result", run: (args) => (args.end(), exportResult("file", "safetensors", null)) },
];
