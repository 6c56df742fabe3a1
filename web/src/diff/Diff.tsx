/** The Diff workspace: its views, and what stands in for them before two models are chosen. */

import type { ReactNode } from "react";

import { quote } from "../charts/text";
import { Placeholder } from "../shell/Placeholder";
import { heldAs, shortName } from "../shell/state/sources";
import { Action } from "../shell/widgets/controls";
import { NeedsModel } from "../shell/widgets/NeedsModel";
import { useFields } from "../shell/widgets/useFields";
import { Compared } from "./Compared";
import { SidePicker } from "./DiffBar";
import { Note } from "./Pending";
import { PictureView } from "./PictureView";
import { RepairView } from "./RepairView";
import { ScanView } from "./ScanView";
import { comparisonOf, missingOf, repairOf } from "./state/select";
import { type Comparison, type Repair, VIEWS } from "./state/types";

const TITLES = { scan: "Scan", weights: "Weights", activations: "Activations", locate: "Locate", repair: "Repair" };
const EXAMPLE = ["HuggingFaceTB/SmolLM2-135M", "HuggingFaceTB/SmolLM2-135M-Instruct"];

function Choosing(): ReactNode {
  const state = useFields("status");
  const current = heldAs(state, state.status?.model?.fingerprint);
  if (!current) return <Placeholder />;
  const { id, traits } = current.model;
  const name = shortName(id);
  return (
    <Note title={traits.causal ? "Choose a second model" : "This model can't be compared"}>
      <p>
        {traits.causal
          ? "Diff sets a fine-tuned model against the one that it was made from: where they disagree, what moved, and how to undo one habit. Both are held in memory."
          : `A diff is of two models that continue text, and ${name} is ${traits.noun}. Choose another at the top of the page.`}
      </p>
      {current.adapter && (
        <Action line="diff adapter" className="primary">
          Compare {name} with its base, in one copy of the weights
        </Action>
      )}
      {traits.causal && (
        <div className="row wrap">
          <SidePicker side="tuned" prompt={`A fine-tune of ${name}…`} />
          <SidePicker side="base" prompt={`The base of ${name}…`} />
        </div>
      )}
      <Action line={`diff models ${EXAMPLE.join(" ")}`}>Try SmolLM2-135M against its Instruct version · 540 MB</Action>
    </Note>
  );
}

/** What was found stays on show, under its own models' names, when one of them has gone or changed. */
function Missing({ of: { base, tuned }, repair }: { of: Comparison | Repair; repair: boolean }): ReactNode {
  const state = useFields("status", "connection");
  const missing = missingOf(state, base, tuned);
  if (!missing[0] || state.connection !== "open" || state.status?.loading) return null;
  const namesake = missing.length === 1 ? heldAs(state, missing[0].name) : undefined;
  const names = new Intl.ListFormat("en").format(missing.map(({ name }) => shortName(name)));
  return (
    <div className="banner" role="status" aria-label="Missing model">
      <span>
        {namesake
          ? `The loaded ${names} differs from the one that this is of.`
          : `${names} ${missing.length > 1 ? "aren't" : "isn't"} loaded. What was found can be read, and nothing more asked.`}
      </span>
      {namesake && !repair && (
        <Action line={`diff ${missing[0] === base ? "base" : "tuned"} ${quote(namesake.handle)}`}>
          Compare it as it is now
        </Action>
      )}
      <Action line="diff load">
        {namesake ? "Load the earlier one" : missing.length > 1 ? "Load them" : "Load it"}
      </Action>
    </div>
  );
}

export function Diff(): ReactNode {
  const state = useFields("connection", "status", "diff");
  const [{ view, repairs }, comparison] = [state.diff, comparisonOf(state)];
  if (state.connection === "replay") return <NeedsModel name="Diff" because="a diff runs two models" />;
  const subject = view === "repair" ? repairOf(state) : comparison;
  if (!state.status || (!subject && (state.status.loading || state.connection !== "open"))) return <Placeholder />;
  const body = () => {
    if (view === "repair") return <RepairView />;
    if (!comparison) return <Choosing />;
    if (view !== "scan") return <PictureView slot={view} comparison={comparison} />;
    return (
      <div className="diff-stage">
        <ScanView comparison={comparison} />
        <Compared comparison={comparison} />
      </div>
    );
  };
  return (
    <>
      {subject && <Missing of={subject} repair={view === "repair"} />}
      {(comparison || repairs.length > 0 || view === "repair") && (
        <nav className="diff-views segments" aria-label="Views of the diff">
          {VIEWS.map((each) => (
            <Action key={each} line={`diff view ${each}`} pressed={each === view}>
              {TITLES[each]}
            </Action>
          ))}
        </nav>
      )}
      {body()}
    </>
  );
}
