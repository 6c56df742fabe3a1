/** Why's form of the command `export`. */

import { Refusal } from "../../api/source";
import { download, downloadFrom } from "../../shell/commands/files";
import { getState } from "../../shell/state/store";
import type { Exporter } from "../../shell/workspaces";
import { edgesCsv, graphOf } from "../graph/graph";
import { layoutOf } from "../graph/layout";
import { graphSvg } from "../graph/svg";
import { titleOf } from "../names";
import { requireAnswered } from "./shown";

const FORMS = ["svg", "csv", "json", "safetensors"] as const;

export const whyExporter: Exporter = {
  name: "why",
  usage: `[${FORMS.join("|")}]`,
  complete: () => FORMS,
  run(args) {
    const form = args.left ? args.choice("a format", FORMS) : "svg";
    args.end();
    const { id: key, report, groups } = requireAnswered();
    const name = `why-${key}.${form}`;
    if (form === "safetensors") return downloadFrom(name, "GET /whys/{key}/file", { key });
    if (!report.diagram) throw new Refusal("This why has no graph yet.");
    if (form === "json") return downloadFrom(name, "GET /whys/{key}/circuit", { key });
    if (form === "csv") return download(new Blob([edgesCsv(report, groups)], { type: "text/csv" }), name);
    const layout = layoutOf(graphOf(report, groups, getState().why.collapsed), 900, 0);
    return download(new Blob([graphSvg(layout, report, titleOf(report))], { type: "image/svg+xml" }), name);
  },
};
