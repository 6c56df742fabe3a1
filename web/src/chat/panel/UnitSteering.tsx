/** Steering the reply with a feature or a neuron of an index. */

import { type ReactNode, useMemo, useState } from "react";

import { DEFAULT_UNIT_STRENGTH } from "../../features/commands/features";
import { changeFrom } from "../../explore/commands/intervening";
import { Awaited, Warning } from "../../features/Card";
import { useAnswer, useIndexFlag } from "../../features/hooks";
import { IndexPicker, Search } from "../../features/Lists";
import { Examples } from "../../features/Tokens";
import { number, printable, quote, visible } from "../../charts/text";
import { unitScale } from "../../features/units";
import type { IndexEntry, UnitCard } from "../../api/messages.generated";
import { readerOf } from "../state/select";
import { chosenIndex, indexesOf, nounOf, pickedUnit } from "../../features/state/select";
import { Action, submitting } from "../../shell/widgets/controls";
import { useTrack } from "../../shell/Timeline";
import { useFields, useSelect } from "../../shell/widgets/useFields";
import { Stacking } from "./Stacking";

function Strength({ entry, card }: { entry: IndexEntry; card: UnitCard }): ReactNode {
  const state = useFields("chat", "heard", "status", "busy", "connection");
  const [track, flag] = [useTrack(), useIndexFlag(entry)];
  const [strength, setStrength] = useState(String(DEFAULT_UNIT_STRENGTH));
  const from = track && changeFrom(track);
  // The index is the current model's, so only that model's replies can be steered with it.
  const ofCurrent = readerOf(state)?.handle === state.status?.model?.fingerprint;
  const able = track !== null && state.busy === null && state.connection === "open" && ofCurrent;
  const line = `steer feature ${card.unit} ${strength || quote("")} --token ${from} ${flag}`;
  return (
    <>
      <form className="row" onSubmit={submitting(able && line)}>
        <input
          type="number"
          step="any"
          aria-label="Strength"
          title="Negative steers away."
          value={strength}
          onChange={({ target }) => setStrength(target.value)}
        />
        <span className="grow faint">
          × its robust maximum, {number(card.robust_maximum || -card.robust_minimum, 3)}
        </span>
        <button type="submit" className="primary" disabled={!able}>
          Steer with it
        </button>
      </form>
      <p className="faint small-print clip">
        {track && from !== null
          ? `From token ${from} (${visible(track.tokenAt(from))}) on, beside a random control.`
          : "Send a message first, and then steer its reply."}
      </p>
      <Stacking />
    </>
  );
}

function Picked({ entry, unit }: { entry: IndexEntry; unit: number }): ReactNode {
  const { value: card, problem } = useAnswer("card");
  const scale = useMemo(() => card && unitScale(card), [card]);
  return (
    <>
      <header>
        <h2>
          <span className="accent">{`${nounOf(entry)} ${unit}`}</span>{" "}
          <span className="faint">{printable(card?.label ?? `of ${entry.site}`)}</span>
        </h2>
        <Action line="features on" className="small">
          Open its card
        </Action>
        <Action line="feature off" label="Pick another" className="small">
          ✕
        </Action>
      </header>
      <Warning entry={entry} />
      {card && scale ? (
        <>
          <Strength entry={entry} card={card} />
          <Examples title="Top examples" examples={card.top} scale={scale} first={3} runnable={false} />
        </>
      ) : (
        <Awaited problem={problem} />
      )}
    </>
  );
}

export function UnitSteering(): ReactNode {
  const [entry, all, unit] = [useSelect(chosenIndex), useSelect(indexesOf), useSelect(pickedUnit)];
  const listed = useAnswer("indexes").value !== null;
  if (!listed) return null;
  return (
    <section className="unit-steering" aria-label="Steer with a feature">
      {!entry ? (
        <p className="row faint">
          <span className="grow">To steer with a feature or a neuron, index them first.</span>
          <Action line="features on">Features</Action>
        </p>
      ) : unit === null ? (
        <>
          <h2>Steer with a feature or a neuron</h2>
          <IndexPicker entry={entry} among={all} />
          <Warning entry={entry} />
          <Search entry={entry} />
        </>
      ) : (
        <Picked entry={entry} unit={unit} />
      )}
    </section>
  );
}
