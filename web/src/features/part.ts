/** The indexes have no tab of their own: Explore and Chat show their cards. */

import type { Part } from "../shell/workspaces";
import { featureCommands } from "./commands/features";
import { stopBuilding } from "./state/building";
import { featureQueries, watchIndexes } from "./state/sync";
import { saved, transient } from "./state/types";

export const features: Part = {
  saved,
  transient,
  commands: featureCommands,
  start: watchIndexes,
  queries: featureQueries,
  stop: stopBuilding,
  script: ({ features }) => ({ tasks: features.built }),
};
