import type { ReactNode } from "react";

import type { Chart } from "../../charts/chart";
import { chartSvg } from "../../charts/chartSvg";
import { Action } from "./controls";

interface Props {
  chart: Chart;
  title?: string;
  /** Stands in the header. */
  action?: ReactNode;
  /** Lies over the chart. */
  children?: ReactNode;
}

/** A chart with its export buttons. The markup is our own, and `chartSvg` escapes all text in it. */
export function ChartView({ chart, title = chart.title, action, children }: Props): ReactNode {
  return (
    <section aria-label={chart.title} data-chart={chart.name}>
      <header>
        <h2>{title}</h2>
        {action}
        {["svg", "csv"].map((format) => (
          <Action key={format} line={`export chart ${chart.name} ${format}`} className="small">
            {format.toUpperCase()}
          </Action>
        ))}
      </header>
      <div className="chart-body">
        <div dangerouslySetInnerHTML={{ __html: chartSvg(chart) }} />
        {children}
      </div>
    </section>
  );
}
