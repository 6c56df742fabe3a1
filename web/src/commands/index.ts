/** Importing this registers every command. */

import { displayCommands } from "./display";
import { editCommands } from "./edits";
import { fileCommands } from "./files";
import { guidanceCommands } from "./guidance";
import { modelCommands } from "./models";
import { navigationCommands } from "./navigation";
import { register } from "./registry";
import { runCommands } from "./running";
import { timelineCommands } from "./timeline";

register(
  ...modelCommands,
  ...runCommands,
  ...timelineCommands,
  ...navigationCommands,
  ...editCommands,
  ...displayCommands,
  ...fileCommands,
  ...guidanceCommands,
);

export { allCommands, completions, dispatch } from "./registry";
