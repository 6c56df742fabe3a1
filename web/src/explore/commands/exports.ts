/** Explore's forms of the command `export`. */

import { Refusal } from "../../api/source";
import { chartSvg } from "../../charts/chartSvg";
import { indexIn, requireLoaded } from "../../shell/commands/arguments";
import { announceFile, download, downloadFrom, fileName } from "../../shell/commands/files";
import { getState } from "../../shell/state/store";
import type { Exporter } from "../../shell/workspaces";
import { whyExporter } from "../../why/commands/exports";
import { answeredAbout } from "../../why/state/select";
import { chartCsv, chartsOf } from "../charts";
import { scene } from "../state/scene";

const RECORDING_FORMS = ["rikugan", "lean", "whole", "html"] as const;

const stem = (): string => {
  const { id, model } = requireLoaded().info;
  return `${fileName(model.id)}-${id}`;
};

/** A file of a recording holds no comparison, though one may be on show. */
async function ofOneRun(downloading: Promise<string>): Promise<string> {
  const { compare, run } = getState();
  const note = compare === null ? "" : `\nIt holds run ${run}'s own values, not the difference that is on show.`;
  return (await downloading) + note;
}

export const exploreExporters: Exporter[] = [
  {
    name: "activations",
    usage: "[<L>-<L>] [safetensors|npz]",
    complete: () => ["safetensors", "npz"],
    run(args) {
      const { id, model } = requireLoaded().info;
      const span = /^-?\d/.test(args.peek()?.text ?? "") ? args.next("layers") : `0-${model.n_layers - 1}`;
      const [, from = span, to = from] = /^(\d+)[-–](\d+)$/.exec(span) ?? [];
      const [first, last] = [indexIn(from, "layer", model.n_layers), indexIn(to, "layer", model.n_layers)];
      if (first > last) throw new Refusal(`The layers ${span} run backwards. Give the lower one first.`);
      const format = args.left ? args.choice("a format", ["safetensors", "npz"]) : "safetensors";
      args.end();
      const name = `${stem()}-layers-${first}-${last}.${format}`;
      return ofOneRun(downloadFrom(name, "GET /export/activations", { recording: id, first, last, format }));
    },
  },
  {
    name: "recording",
    usage: "[rikugan|lean|whole|html]",
    complete: () => [...RECORDING_FORMS],
    async run(args) {
      const form = args.left ? args.choice("a format", RECORDING_FORMS) : "rikugan";
      args.end();
      const recording = requireLoaded().info.id;
      const format = form === "html" ? form : "rikugan";
      const lean = form === "lean" || form === "whole" ? form === "lean" : null;
      if (form === "rikugan") await announceFile([recording], "export recording whole", "export recording lean");
      const why = form === "html" ? answeredAbout(getState(), [recording]) : [];
      return ofOneRun(downloadFrom(`${stem()}.${format}`, "GET /export/recording", { recording, format, lean, why }));
    },
  },
  {
    name: "screenshot",
    async run(args) {
      args.end();
      const name = `${stem()}.png`;
      if (!scene.screenshot)
        throw new Refusal(
          "There is no 3D scene to capture, since WebGL is off. The charts in the panel can still be downloaded.",
        );
      return download(await scene.screenshot(), name);
    },
  },
  {
    name: "chart",
    usage: "<name> [svg|csv]",
    complete: (typed, state) => (typed.length ? ["svg", "csv"] : chartsOf(state).map((chart) => chart.name)),
    run(args) {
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
  },
  whyExporter,
];
