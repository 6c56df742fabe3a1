/** Running the pruned model in Explore and Chat, before it is exported. */

import type { PlanSpec } from "../../api/messages.generated";
import { addRun, showing } from "../../explore/state/recordings";
import { newId, perform, requireIdle } from "../../shell/state/recordings";
import { getState, setState } from "../../shell/state/store";
import { withPrune } from "./acting";
import type { Preview } from "./types";

const PROMPT = "The Eiffel Tower is located in the city of";

export const setPreview = (preview: Preview | null): void => setState((state) => withPrune(state, { preview }));

/** The prompt on show, as a new run. The old one stays, to be compared with. */
export async function runPromptUnder(plan: PlanSpec | null): Promise<void> {
  requireIdle();
  const { loaded, status } = getState();
  const info = loaded?.info;
  const fits = info && !info.image && info.model.fingerprint === status?.model?.fingerprint;
  const prompt = fits ? info.token_ids.slice(0, info.prompt_length) : PROMPT;
  await perform(
    { type: "run", id: newId(), prompt, ...(plan && { plan }) },
    plan?.heal ? "Healing and running" : "Running",
    showing("end", (state, first) => addRun(state, first, [])),
  );
}
