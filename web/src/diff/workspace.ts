import { plural } from "../charts/text";
import { shortName } from "../shell/state/sources";
import { getState, setState, type State, store } from "../shell/state/store";
import { SCRIPT_EXPORT, type Workspace } from "../shell/workspaces";
import { diffCommand } from "./commands/diff";
import { Diff } from "./Diff";
import { DiffBar } from "./DiffBar";
import { diffKeys } from "./keys";
import { DiffPanel } from "./panel/DiffPanel";
import { takeText } from "./ScanView";
import { chooseByDefault } from "./state/choosing";
import { comparisonOf } from "./state/select";
import { diffQueries, stopDiff } from "./state/sync";
import { saved, transient } from "./state/types";
import { TrialBadge } from "./TrialBadge";

/** The jobs whose results the work shows. */
const resultsOf = ({ diff }: Pick<State, "diff">): string[] => [
  ...diff.comparisons.flatMap(({ jobs }) => Object.values(jobs).map(({ id }) => id)),
  ...diff.repairs.map(({ job }) => job.id),
];

export const diff: Workspace = {
  name: "diff",
  title: "Diff",
  question: "What did a fine-tune change, and can I undo it?",
  Bar: DiffBar,
  liveOnly: true,
  Stage: Diff,
  Panel: DiffPanel,
  Shared: TrialBadge,
  keys: diffKeys,
  commands: [diffCommand],
  exports: [{ title: "Repaired model…", line: "diff view repair" }, SCRIPT_EXPORT],
  saved,
  transient,
  // Later, so that a command which names its own models comes first.
  start() {
    store.subscribe((state) => {
      if (state.workspace === "diff" && !comparisonOf(state)) setTimeout(() => chooseByDefault(getState()));
    });
  },
  queries: diffQueries,
  stop: () => stopDiff(),
  onWork: () => setState(({ exportFolder }) => ({ ...transient, exportFolder })),
  refers: (state) => ({
    results: resultsOf(state),
    recordings: state.diff.repairs.flatMap(({ job }) => job.recording ?? []),
  }),
  topic(state) {
    const comparison = comparisonOf(state);
    const pair = comparison && `${shortName(comparison.tuned.name)} against ${shortName(comparison.base.name)}`;
    return pair ?? state.diff.repairs.at(-1)?.title;
  },
  summary: ({ diff: { comparisons, repairs } }) =>
    repairs.length ? plural(repairs.length, "repair") : comparisons.length ? plural(comparisons.length, "diff") : null,
  script: (state) => ({ diffs: resultsOf(state) }),
  takeFile: takeText,
};
