/** Importing this registers every command. */

import { chatCommands } from "./chat";
import { displayCommands } from "./display";
import { editCommands } from "./edits";
import { featureCommands } from "./features";
import { fileCommands } from "./files";
import { guidanceCommands } from "./guidance";
import { investigationCommands } from "./investigations";
import { lensCommands } from "./lenses";
import { modelCommands } from "./models";
import { navigationCommands } from "./navigation";
import { pairCommands } from "./pairs";
import { probeCommands } from "./probing";
import { pruneCommands } from "./pruning";
import { register, shownIn } from "./registry";
import { resultCommands } from "./results";
import { runCommands } from "./running";
import { thoughtCommands } from "./thoughts";
import { timelineCommands } from "./timeline";
import { workspaceCommands } from "./workspace";

register(
  ...workspaceCommands,
  ...modelCommands,
  ...shownIn("explore", runCommands),
  ...timelineCommands,
  ...shownIn("explore", [...navigationCommands, ...editCommands]),
  ...displayCommands,
  ...featureCommands,
  ...shownIn("chat", [...chatCommands, ...lensCommands, ...thoughtCommands]),
  ...shownIn("probe", [...pairCommands, ...probeCommands, ...resultCommands]),
  ...shownIn("prune", pruneCommands),
  ...fileCommands,
  ...investigationCommands,
  ...guidanceCommands,
);

export { allCommands, completions, dispatch } from "./registry";
