/** What indexes add to Explore's side panel. */

import type { ReactNode } from "react";

import { coverageText, placeText } from "./units";
import type { IndexEntry, Unit } from "../api/messages.generated";
import * as select from "./state/select";
import { Action } from "../shell/widgets/controls";
import { useFields, useSelect } from "../shell/widgets/useFields";
import { Builder, Progress } from "./Builder";
import { Awaited, Card, Warning } from "./Card";
import { useAnswer, useIndexFlag } from "./hooks";
import { Active, IndexPicker } from "./Lists";

function Indexed({ entry, unit }: { entry: IndexEntry; unit: number }): ReactNode {
  const flag = useIndexFlag(entry);
  return (
    <>
      <header>
        <h2>What it responds to</h2>
        <Action line={`feature ${unit} ${flag}`} className="small">
          Open in Features
        </Action>
      </header>
      <p className="faint small-print">In {coverageText(entry)}.</p>
      <Progress />
      <Card entry={entry} slot="neuron" />
    </>
  );
}

/** A replay and another model's run have no index to look in. */
export function NeuronSection({ unit }: { unit: Unit }): ReactNode {
  const [entry, own] = [useSelect(select.neuronIndex), useSelect(select.ownRecording)];
  const { value, problem } = useAnswer("indexes");
  const corpus = useSelect(({ status }) => (status?.model?.traits.reads_text ? "a text" : "some images"));
  if (!own) return null;
  return (
    <section aria-label="What it responds to">
      {entry ? (
        <Indexed entry={entry} unit={unit.index} />
      ) : value ? (
        <>
          <p>
            Index layer {unit.layer} over {corpus}, to see what each of its neurons responds to.
          </p>
          <Progress />
          <Builder target={{ layer: unit.layer }} />
        </>
      ) : (
        <Awaited problem={problem} />
      )}
    </section>
  );
}

/** At level 3, unless the Features view lists them already. */
export function LayerFeatures(): ReactNode {
  const [entry, among] = [useSelect(select.activeIndex), useSelect(select.layerDictionaries)];
  const { open } = useFields("features").features;
  if (!entry || open) return null;
  return (
    <section className="layer-features" aria-label="Active features">
      {among.length > 1 ? (
        <IndexPicker entry={entry} among={among} />
      ) : (
        <h2 className="clip">Features of {placeText(entry)}</h2>
      )}
      <Warning entry={entry} />
      <Active entry={entry} />
    </section>
  );
}
