/** The side panel: the result's exact numbers, how it was made, and this tab's other results. */

import { Fragment, type ReactNode } from "react";

import { coverageOf } from "../results/coverage";
import { metricName } from "../results/quantities";
import { examplesIn, factsOf, kindOf, meanOver, pick, type Result } from "../results/result";
import { number, plural, printable, shorten } from "../../charts/text";
import type { PairSpec } from "../../api/messages.generated";
import { type Shown, shownOf } from "../state/select";
import { Action } from "../../shell/widgets/controls";
import { useFields, useSelect } from "../../shell/widgets/useFields";
import { Cells } from "./Cells";
import { CircuitPanel } from "./CircuitPanel";

const DIRECTIONS = { denoise: "clean values into the corrupt run", noise: "corrupt values into the clean run" };

/** Unedited scores, and the parts of a logit that no cell holds. */
function totalsOf(result: Result, example: number | null): [string, string][] {
  const [clean, corrupt] =
    result.facts.direction === "denoise" ? ["source_score", "baseline"] : ["baseline", "source_score"];
  const names = {
    [clean]: result.facts.direction ? "Clean score" : "Unedited score",
    [corrupt]: "Corrupt score",
    clean_score: "Clean score",
    corrupt_score: "Corrupt score",
    ...(kindOf(result) === "reading" && { score: "Score", embedding: "From the embedding", bias: "From biases" }),
  };
  return Object.entries(names).flatMap(([name, title]) => {
    const tensor = result.tensors[name];
    const one = tensor && (example === null ? meanOver(tensor, "example") : pick(tensor, "example", example));
    return one ? [[title, number(one.data[0]) + (example === null && tensor.data.length > 1 ? " (mean)" : "")]] : [];
  });
}

function rowsOf({ result, entry, outcome, sheet }: Shown, pairs: PairSpec[]): [string, string | false | null][] {
  const { metric, direction, site, receivers, estimated } = result.facts;
  const [kind, example] = [kindOf(result), sheet?.example ?? null];
  const own = typeof metric === "string" ? metric : example === null ? null : (metric?.[example] ?? null);
  const [target, count] = [
    (example !== null || examplesIn(result) === 1) && factsOf(result, example).target,
    examplesIn(result),
  ];
  const lone = count === 1 && (kind === "sweep" || kind === "circuit");
  const measured =
    lone && entry.ending === "done" ? "1 example, so there are no intervals" : count > 1 && coverageOf(result);
  const pair = pairs.length === 1 ? pairs[0] : example === null ? undefined : pairs[example];
  const text = (prompt: PairSpec["corrupt"]) =>
    Boolean(prompt) && shorten(typeof prompt === "string" ? prompt : JSON.stringify(prompt), 200);
  return [
    ["Prompt", text(pair?.clean)],
    ["Corrupt", (direction !== null || entry.request.method === "ablate") && text(pair?.corrupt)],
    ["Image", entry.request.image?.name ?? null],
    [
      "Metric",
      metric !== null &&
        (target
          ? kind === "sweep"
            ? target
            : `${metricName(result)} of ${target}`
          : (own ?? `each pair's own ${metricName(result)}`)),
    ],
    ["Direction", direction && DIRECTIONS[direction]],
    ["Site", site],
    ["Receivers", receivers.join(", ")],
    ["Estimated", estimated && "from one gradient; confirmed cells are exact"],
    [kind === "circuit" ? "Tested on" : "Measured", (kind !== "circuit" || entry.ending === "done") && measured],
    ...(entry.ending === "done" ? totalsOf(result, example) : []),
    ["Model", `${entry.model}, ${entry.dtype}`],
    ["Took", outcome.final && `${number(outcome.seconds, 2)} s`],
  ];
}

function Cautions({ shown: { result } }: { shown: Shown }): ReactNode {
  const { notices, missing } = result.facts;
  const gaps = [...new Set(Object.values(missing))].map((reason) => {
    const layers = Object.keys(missing).filter((layer) => missing[layer] === reason);
    return `No value for ${layers.length > 1 ? "layers" : "layer"} ${layers.join(", ")}. ${reason}`;
  });
  const omitted = result.omitted.length
    ? [`Too large for the page, but in the download: ${result.omitted.join(", ")}.`]
    : [];
  const all = [...notices, ...gaps, ...omitted];
  if (!all.length) return null;
  return (
    <section aria-label="Notices">
      {all.map((text) => (
        <p key={text} className="caution">
          {printable(text)}
        </p>
      ))}
    </section>
  );
}

function Facts({ shown }: { shown: Shown }): ReactNode {
  const { entry, result } = shown;
  const pairs = useSelect((state) => state.probe.sets[entry.set]) ?? [];
  const downloads = [
    ...(result.figures.length
      ? [
          ["PNG", "figure"],
          ["SVG", "figure svg"],
        ]
      : []),
    ["CSV", "table"],
    ["File", "result"],
  ];
  return (
    <section aria-label="About this result">
      <header>
        <h2>About this result</h2>
        {downloads.map(([title, what]) => (
          <Action key={what} line={`export ${what}`} className="small" disabled={entry.ending !== "done"}>
            {title}
          </Action>
        ))}
      </header>
      <dl className="figures-list">
        {rowsOf(shown, pairs).map(
          ([name, value]) =>
            value && (
              <Fragment key={name}>
                <dt className="faint">{name}</dt>
                <dd>{printable(value)}</dd>
              </Fragment>
            ),
        )}
      </dl>
    </section>
  );
}

function History(): ReactNode {
  const { entries, shown, sets } = useFields("probe").probe;
  return (
    <section aria-label="Results">
      <header>
        <h2>Results</h2>
      </header>
      {!entries.length && (
        <p className="faint">
          Each method that you run is listed here, and goes into <code>export python</code>.
        </p>
      )}
      {entries.toReversed().map(({ number, title, settings, set, ending }) => {
        const count = sets[set]?.length ?? 0;
        const notes = [settings, count > 1 && plural(count, "pair"), ending === "cancelled" && "cancelled"];
        return (
          <div className="row run" key={number}>
            <Action line={`result ${number}`} pressed={number === shown} className="grow">
              {number} {title} <span className="faint">{notes.filter(Boolean).join(" · ")}</span>
            </Action>
          </div>
        );
      })}
      {entries.length > 0 && (
        <p className="faint small-print">
          Saving keeps their pairs and settings, to run again. To keep a result's numbers, download its CSV or File.
        </p>
      )}
    </section>
  );
}

export function ProbePanel(): ReactNode {
  const state = useFields("probe", "outcomes", "connection");
  const shown = shownOf(state);
  if (state.connection === "replay") return null;
  return (
    <>
      {shown && <Cautions shown={shown} />}
      {shown?.sheet && <Cells shown={shown} sheet={shown.sheet} />}
      {shown?.result.tensors.joins && <CircuitPanel shown={shown} />}
      {shown && <Facts shown={shown} />}
      <History />
    </>
  );
}
