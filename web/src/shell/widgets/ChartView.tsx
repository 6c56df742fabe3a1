import type { ReactNode } from "react";

import type { Chart } from "../../charts/chart";
import { chartSvg } from "../../charts/chartSvg";
import { Action } from "./controls";

/** A chart with its export buttons. The markup is our own, and `chartSvg` escapes all text in it. */
export function ChartView({ chart, title = chart.title }: { chart: Chart; title?: string }): ReactNode {
  return (
    <section aria-label={chart.title} data-chart={chart.name}>
      <header>
        <h2>{title}</h2>
        {["svg", "csv"].map((format) => (
          <Action key={format} line={`export chart ${chart.name} ${format}`} className="small">
            {format.toUpperCase()}
          </Action>
        ))}
      </header>
      <div dangerouslySetInnerHTML={{ __html: chartSvg(chart) }} />
    </section>
  );
}
