/** Why has no tab of its own: Explore and Chat show its answers. */

import { setState } from "../shell/state/store";
import type { Part } from "../shell/workspaces";
import { whyCommand } from "./commands/why";
import { forgetFlight, stopAsking } from "./state/asking";
import { followOpening, followThePage, showReplaysWhys, whyQueries } from "./state/following";
import { followWhyLink, whyFields } from "./state/link";
import { askedInUse } from "./state/select";
import { saved, transient } from "./state/types";

export const why: Part = {
  saved,
  transient,
  commands: [whyCommand],
  start: followThePage,
  queries: whyQueries,
  stop: stopAsking,
  link: { write: whyFields, follow: followWhyLink },
  onSource: () => (forgetFlight(), {}),
  onStatus: followOpening,
  onReplay: showReplaysWhys,
  onWork: () => (forgetFlight(), setState(transient)),
  refers(state) {
    const asked = askedInUse(state).filter(({ title }) => title);
    return { recordings: asked.map(({ ask }) => ask.recording), results: asked.flatMap(({ id }) => id ?? []) };
  },
  topic: (state) => askedInUse(state).findLast(({ groups }) => groups?.length)?.title,
  script: (state) => ({ whys: askedInUse(state).flatMap(({ id, title }) => (id && title ? id : [])) }),
};
