/** Commands that export results, and that save and open investigations. */

import { chartCsv, chartsOf } from "../picture/charts";
import { chartSvg } from "../picture/chartSvg";
import { bytes, plural } from "../picture/text";
import type { Investigation, InvestigationEntry, ScriptRequest } from "../source/messages.generated";
import { Refusal } from "../source/source";
import { refreshLists } from "../state/opening";
import { restore, showRun } from "../state/recordings";
import { parseWork, workOf } from "../state/saved";
import { server } from "../state/sources";
import { getState, setState } from "../state/store";
import { type Arguments, indexIn, requireLoaded } from "./arguments";
import { type Command, scene } from "./registry";

const group = "Keep";

function download(file: Blob, name: string): string {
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

const stem = (): string => {
  const { id, model } = requireLoaded().info;
  return `${model.id
    .split("/")
    .at(-1)
    ?.replace(/[^\w.-]/g, "_")}-${id}`;
};

const recordingIds = (): string[] => [
  ...new Set(getState().runs.flatMap((run) => [run.origin, run.shown, run.baseline ?? run.origin])),
];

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
    return fetchAndDownload("GET", path, `${stem()}-layers-${first}-${last}.${format}`);
  },
  recording(args) {
    const format = args.left ? args.choice("a format", ["rikugan", "html"]) : "rikugan";
    args.end();
    return fetchAndDownload(
      "GET",
      `export/recording?recording=${requireLoaded().info.id}&format=${format}`,
      `${stem()}.${format}`,
    );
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
    const { steps, readings } = getState();
    const body: ScriptRequest = { steps, readings, recordings: recordingIds() };
    return fetchAndDownload("POST", "export/python", "investigation.py", body);
  },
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
    group,
    usage:
      "export activations [<L>-<L>] [safetensors|npz] | recording [rikugan|html] | screenshot | python | chart <name> [svg|csv]",
    summary:
      "Download tensors, the recording, a replay that opens anywhere, a picture, a chart, or a script that repeats this tab's work.",
    complete(typed, state) {
      const charts = () => (typed.length === 1 ? chartsOf(state).map((chart) => chart.name) : ["svg", "csv"]);
      if (!typed.length) return Object.keys(EXPORTS);
      return (
        { recording: ["rikugan", "html"], activations: ["safetensors", "npz"], chart: charts() }[typed[0] ?? ""] ?? []
      );
    },
    run: (args) => EXPORTS[args.choice("something to export", Object.keys(EXPORTS))]?.(args) ?? "",
  },
  {
    name: "save",
    group,
    usage: "save <name> [--replace]",
    summary: "Keep this tab's prompts, edits, branches and results on the server, across restarts.",
    flags: { replace: "switch" },
    complete: (typed, { investigations }) => (typed.length ? [] : investigations),
    async run(args) {
      const name = args.text("a name");
      args.end();
      const live = server();
      requireLoaded();
      const recordings = recordingIds();
      for (const id of recordings) await restore(id).catch(() => undefined);
      const replace = args.flag("replace") !== undefined || getState().investigation === name;
      const body: Investigation = { recordings, page: { ...workOf(getState()), investigation: name } };
      const saved = await live.json<InvestigationEntry>(
        "PUT",
        `investigations/${encodeURIComponent(name)}?replace=${replace}`,
        body,
      );
      setState({ investigation: name });
      await refreshLists();
      return `Saved ${plural(getState().runs.length, "run")} as ${saved.name} (${bytes(saved.size_bytes)}). \`open ${name}\` brings them back.`;
    },
  },
  {
    name: "open",
    group,
    usage: "open [<name>]",
    summary: "Open a saved investigation in place of this tab's work, or list them.",
    complete: (typed, { investigations }) => (typed.length ? [] : investigations),
    async run(args) {
      if (!args.left) {
        await refreshLists();
        return getState().investigations.join("\n") || "Nothing is saved yet. Use: save <name>";
      }
      const name = args.text("a name");
      args.end();
      if (getState().busy) throw new Refusal("The model is still working. Wait for it, or stop it with `cancel`.");
      const work = parseWork(
        (await server().json<Investigation>("POST", `investigations/${encodeURIComponent(name)}/open`)).page,
      );
      const run = work?.runs.find((each) => each.number === work.run);
      if (!work || !run)
        throw new Refusal(
          `The investigation ${name} is damaged: its list of runs can't be read. Restore it from a copy.`,
        );
      await showRun(run, "keep", ({ flights }) => ({
        ...work,
        investigation: name,
        loaded: null,
        flights: flights + 1,
      }));
      const needed =
        run.model === getState().status?.model?.id ? "" : ` To edit or run more, first \`load ${run.model}\`.`;
      return `Opened ${name}: ${plural(work.runs.length, "run")}.${needed}`;
    },
  },
];
