/** Probe's forms of the command `export`. */

import { offering } from "../../api/source";
import { downloadFrom, fileName } from "../../shell/commands/files";
import type { Exporter } from "../../shell/workspaces";
import { viewNamed } from "../results/view";
import { shownOf } from "../state/select";
import { requireShown } from "./results";

const PICTURES = ["png", "svg"];

/** From the server, which has all of the result. */
async function exportResult(route: "figure" | "table" | "file", format: string, name: string | null): Promise<string> {
  const shown = await requireShown();
  const { entry } = shown;
  if (entry.ending !== "done")
    throw offering(
      `Result ${entry.number} is incomplete. Let it finish, or run it again.`,
      "Run it again",
      "result again",
    );
  const { id, method } = entry.request;
  const view = route === "file" ? {} : name === null ? shown.view : viewNamed(shown, name, route === "figure");
  const { size: edges, quantity, example: which } = view;
  const example = typeof which === "number" && `example-${which}`;
  const parts = [
    entry.model,
    method,
    String(entry.number),
    name,
    example,
    typeof edges === "number" && `${edges}-edges`,
  ];
  const file = `${parts.flatMap((part) => (part ? fileName(part) : [])).join("-")}.${format}`;
  if (route === "file") return downloadFrom(file, "GET /probe/{key}/file", { key: id });
  const asked = { key: id, name: view.name, quantity, edges, example: typeof which === "number" ? which : null };
  return route === "table"
    ? downloadFrom(file, "GET /probe/{key}/table", asked)
    : downloadFrom(file, "GET /probe/{key}/figure", { ...asked, format: format === "svg" ? "svg" : "png" });
}

export const probeExporters: Exporter[] = [
  {
    name: "figure",
    usage: "[<name>] [png|svg]",
    complete: (typed, state) => [
      ...(typed.length ? [] : (shownOf(state)?.result.description.figures.map(({ name }) => name) ?? [])),
      ...PICTURES,
    ],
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
    complete: (_, state) => Object.keys(shownOf(state)?.result.shapes ?? {}),
    run(args) {
      const name = args.left ? args.next("a tensor") : null;
      args.end();
      return exportResult("table", "csv", name);
    },
  },
  { name: "result", run: (args) => (args.end(), exportResult("file", "safetensors", null)) },
];
