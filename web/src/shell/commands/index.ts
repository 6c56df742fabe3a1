/** Importing this registers every command. */

import { chatCommands } from "../../chat/commands/chat";
import { displayCommands } from "../../explore/commands/display";
import { editCommands } from "../../explore/commands/edits";
import { featureCommands } from "../../features/commands/features";
import { fileCommands } from "./files";
import { guidanceCommands } from "./guidance";
import { investigationCommands } from "./investigations";
import { lensCommands } from "../../chat/commands/lenses";
import { modelCommands } from "./models";
import { navigationCommands } from "../../explore/commands/navigation";
import { pairCommands } from "../../probe/commands/pairs";
import { probeCommands } from "../../probe/commands/probing";
import { pruneCommands } from "../../prune/commands/pruning";
import { register, shownIn } from "./registry";
import { resultCommands } from "../../probe/commands/results";
import { runCommands } from "../../explore/commands/running";
import { thoughtCommands } from "../../chat/commands/thoughts";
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
