/** Why has no tab of its own: Explore and Chat show its answers. */

import type { Part } from "../shell/workspaces";
import { saved, transient } from "./state/types";

export const why: Part = { saved, transient, commands: [] };
