import { shownIn } from "../shell/commands/registry";
import type { Workspace } from "../shell/workspaces";
import { pruneCommands } from "./commands/pruning";
import { takeCorpus } from "./corpusFile";
import { pruneKeys } from "./keys";
import { PrunePanel } from "./panel/PrunePanel";
import { PreviewBadge } from "./PreviewBadge";
import { Prune } from "./Prune";
import { PruneBar } from "./PruneBar";
import { pruneQueries, watchPruning } from "./state/sync";
import { stopSlowWork } from "./state/needs";
import { saved, transient } from "./state/types";
import { watchActor } from "./input";

export const prune: Workspace = {
  name: "prune",
  title: "Prune",
  question: "Which layers can go, and what breaks?",
  Bar: PruneBar,
  liveOnly: true,
  Stage: Prune,
  Panel: PrunePanel,
  Shared: PreviewBadge,
  keys: pruneKeys,
  commands: shownIn("prune", pruneCommands),
  exports: [
    { title: "Pruned model…", line: "prune drawer open" },
    { title: "Plan (JSON)", line: "prune download plan" },
    { title: "Python script of this plan", line: "prune download python" },
  ],
  stop: stopSlowWork,
  saved,
  transient,
  start() {
    watchActor();
    watchPruning();
  },
  queries: pruneQueries,
  topic: ({ prune }) => (Object.values(prune.benches).some(({ log }) => log.length) ? "A pruning plan" : null),
  takeFile: takeCorpus,
};
