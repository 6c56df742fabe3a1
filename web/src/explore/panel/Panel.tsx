/** The side panel: exact numbers for what the scene shows. */

import type { ReactNode } from "react";

import { LayerFeatures } from "../../features/Sections";
import { chartsOf } from "../charts";
import { visible } from "../../charts/text";
import { ChartView } from "../../shell/widgets/ChartView";
import { useFields } from "../../shell/widgets/useFields";
import { NextWhy, PredictionWhys } from "../../why/Asking";
import { WhyPanel } from "../../why/panel/WhyPanel";
import { Edits } from "./Edits";
import { ImageGrid } from "./ImageGrid";
import { Inspector } from "./Inspector";
import { Runs } from "./Runs";
import { Examples, Starters } from "./Starters";
import { TokenClasses } from "./TokenClasses";
import { Likeness } from "../../why/panel/Likeness";

function Numbers(): ReactNode {
  const state = useFields("loaded", "details", "position", "selection", "display", "compare", "run", "view");
  const { loaded, selection, position } = state;
  if (!loaded) return null;
  const [charts, { pooled, generates }] = [chartsOf(state), loaded.info.model.traits];
  const named = (...names: string[]) => names.flatMap((name) => charts.filter((chart) => chart.name === name));
  return (
    <>
      {named("predictions").map((chart) => (
        <ChartView
          key={chart.name}
          chart={chart}
          title={
            chart.title + (pooled ? "" : ` ${generates ? "after" : "at"} ${visible(loaded.info.tokens[position])}`)
          }
          action={<NextWhy className="why-main" />}
        >
          {chart.kind === "ranking" && <PredictionWhys chart={chart} />}
        </ChartView>
      ))}
      <Likeness />
      <TokenClasses />
      <Edits />
      <LayerFeatures />
      {loaded.info.image && <ImageGrid loaded={loaded} image={loaded.info.image} />}
      {named("layers", "stream").map((chart) => (
        <ChartView key={chart.name} chart={chart} />
      ))}
      <Runs folded={selection !== null} />
      {selection ? (
        <Inspector unit={selection} info={loaded.info} charts={named("pattern", "series", "histogram")} />
      ) : (
        <Starters />
      )}
    </>
  );
}

export function Panel(): ReactNode {
  if (!useFields("loaded").loaded) return null;
  return (
    <WhyPanel
      other="Predictions and numbers"
      after={
        <>
          <Likeness />
          <TokenClasses />
          <Edits />
          <Examples />
        </>
      }
    >
      <Numbers />
    </WhyPanel>
  );
}
