/** The workspaces that exist. Each fills the stage and the side panel; the header, timeline and terminal are shared. */

import { Explore } from "../explore/Explore";
import { Panel } from "../explore/panel/Panel";

export const WORKSPACES = [
  { name: "Explore", question: "Where is the model working on this prompt?", Stage: Explore, Panel },
] as const;
