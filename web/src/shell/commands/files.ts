/** The command that exports results as files. */

import { chartCsv, chartsOf } from "../../explore/charts";
import { chartSvg } from "../../charts/chartSvg";
import { viewOf } from "../../probe/results/download";
import { bytes } from "../../charts/text";
import type { ChatExport, ScriptRequest } from "../../api/messages.generated";
import { Refusal } from "../../api/source";
import { lensesOf, requireChat } from "../../chat/state/select";
import { probeSteps, type Shown, shownOf } from "../../probe/state/select";
import { requireIdle, restore } from "../../explore/state/recordings";
import { recordingIds } from "../../explore/state/select";
import { server, serverWithModel } from "../state/sources";
import { getState } from "../state/store";
import { type Arguments, indexIn, requireLoaded } from "./arguments";
import { type Command, scene } from "./registry";
import { requireShown } from "../../probe/commands/results";

export function download(file: Blob, name: string): string {
  const link = Object.assign(document.createElement("a"), { href: URL.createObjectURL(file), download: name });
  link.click();
  setTimeout(() => URL.revokeObjectURL(link.href), 60_000);
  return `Downloaded ${name} (${bytes(file.size)}).`;
}

async function fetchAndDownload(method: string, path: string, name: string, body?: unknown): Promise<string> {
  const response = await server().file(method, path, body);
  const notes = JSON.parse(response.headers.get("Rikugan-Notes") ?? "[]") as string[];
  return [download(await response.blob(), name), ...notes].join("\n");
}

const fileName = (model: string): string => model.replace(/.*\//, "").replace(/[^\w.-]/g, "_");

const stem = (): string => {
  const { id, model } = requireLoaded().info;
  return `${fileName(model.id)}-${id}`;
};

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

/** A file of a recording holds no comparison, though one may be on show. */
async function ofOneRun(downloading: Promise<string>): Promise<string> {
  const { compare, run } = getState();
  const note = compare === null ? "" : `\nIt holds run ${run}'s own values, not the difference that is on show.`;
  return (await downloading) + note;
}

const OF_RESULTS = ["figure", "table", "result"];
const PICTURES = ["png", "svg"];

const EXPORTS: Record<string, (args: Arguments) => string | Promise<string>> = {
  activations(args) {
    const { id, model } = requireLoaded().info;
    const span = /^-?\d/.test(args.peek()?.text ?? "") ? args.next("layers") : `0-${model.n_layers - 1}`;
    const [, from = span, to = from] = /^(\d+)[-–](\d+)$/.exec(span) ?? [];
    const [first, last] = [indexIn(from, "layer", model.n_layers), indexIn(to, "layer", model.n_layers)];
    if (first > last) throw new Refusal(`The layers ${span} run backwards. Give the lower one first.`);
    const format = args.left ? args.choice("a format", ["safetensors", "npz"]) : "safetensors";
    args.end();
    const path = `export/activations?recording=${id}&first=${first}&last=${last}&format=${format}`;
    return ofOneRun(fetchAndDownload("GET", path, `${stem()}-layers-${first}-${last}.${format}`));
  },
  recording(args) {
    const format = args.left ? args.choice("a format", ["rikugan", "html"]) : "rikugan";
    args.end();
    const path = `export/recording?recording=${requireLoaded().info.id}&format=${format}`;
    return ofOneRun(fetchAndDownload("GET", path, `${stem()}.${format}`));
  },
  async screenshot(args) {
    args.end();
    const name = `${stem()}.png`;
    if (!scene.screenshot)
      throw new Refusal("There is no 3D scene to capture, since WebGL is off. Use `export chart`.");
    return download(await scene.screenshot(), name);
  },
  python(args) {
    args.end();
    requireLoaded();
    const state = getState();
    const { steps, readings } = state;
    const body: ScriptRequest = { steps, readings, probes: probeSteps(state), recordings: recordingIds(state) };
    return fetchAndDownload("POST", "export/python", "investigation.py", body);
  },
  async chat(args) {
    args.end();
    serverWithModel();
    const { reply: shown } = requireChat(getState());
    requireIdle();
    const turns = getState().chat.turns.map((turn) => ({
      ...turn,
      replies: turn.replies.map(({ recording, kind, label, parent, position }) => ({
        recording,
        kind,
        label,
        parent,
        position,
      })),
    }));
    for (const { recording } of turns.flatMap((turn) => turn.replies)) await restore(recording);
    const body: ChatExport = { turns, lenses: lensesOf(getState()).map((lens) => lens.id) };
    return fetchAndDownload("POST", "export/chat", `${fileName(shown.model)}-chat-${shown.recording}.html`, body);
  },
  figure(args) {
    const name = args.left && !PICTURES.includes(args.peek()?.text ?? "") ? args.next("a figure") : null;
    const format = args.left ? args.choice("a format", PICTURES) : "png";
    args.end();
    return exportResult("figure", format, name);
  },
  table(args) {
    const name = args.left ? args.next("a tensor") : null;
    args.end();
    return exportResult("table", "csv", name);
  },
  result: (args) => (args.end(), exportResult("file", "safetensors", null)),
  chart(args) {
    requireLoaded();
    const charts = chartsOf(getState(), true);
    const name = args.choice(
      "a chart on show",
      charts.map((chart) => chart.name),
    );
    const format = args.left ? args.choice("a format", ["svg", "csv"]) : "svg";
    args.end();
    const chart = charts.find((each) => each.name === name);
    if (!chart) throw new Refusal(`The chart ${name} is not on show.`);
    const file =
      format === "svg"
        ? new Blob([chartSvg(chart, true)], { type: "image/svg+xml" })
        : new Blob([chartCsv(chart)], { type: "text/csv" });
    return download(file, `${stem()}-${name}.${format}`);
  },
};

export const fileCommands: Command[] = [
  {
    name: "export",
    group: "Keep",
    usage:
      "export activations [<L>-<L>] [safetensors|npz] | recording [rikugan|html] | chat | screenshot | python | chart <name> [svg|csv] | figure [<name>] [png|svg] | table [<tensor>] | result",
    summary:
      "Download tensors, the recording, a replay of it or of the chat that opens anywhere, a picture, a chart, Probe's result, or a script that repeats this tab's work.",
    complete(typed, state) {
      const charts = () => (typed.length === 1 ? chartsOf(state).map((chart) => chart.name) : ["svg", "csv"]);
      if (!typed.length) return Object.keys(EXPORTS);
      const result = shownOf(state)?.result;
      if (typed[0] === "figure") return [...(typed.length === 1 ? (result?.figures ?? []) : []), ...PICTURES];
      if (typed[0] === "table") return Object.keys(result?.tensors ?? {});
      return (
        { recording: ["rikugan", "html"], activations: ["safetensors", "npz"], chart: charts() }[typed[0] ?? ""] ?? []
      );
    },
    workspace: (first = "") =>
      first === "chat" ? "chat" : first === "python" ? null : OF_RESULTS.includes(first) ? "probe" : "explore",
    run: (args) => EXPORTS[args.choice("something to export", Object.keys(EXPORTS))]?.(args) ?? "",
  },
];
