/** From the server's problems to refusals, with the command that carries out each remedy. */

import type { RemedyInfo } from "./messages.generated";
import { type Offer, Refusal } from "./source";

const OFFERS: Record<RemedyInfo["action"], (subject: string) => Offer | null> = {
  fit_lens: (lens) => ({ label: `Fit a ${lens} lens`, line: `lens fit ${JSON.stringify(lens)}` }),
  load_model: (name) => ({ label: `Load ${name.split("/").at(-1)}`, line: `load ${JSON.stringify(name)}` }),
  new_chat: () => ({ label: "Start a new chat", line: "chat new" }),
  // The form that asked for the index knows the command.
  rebuild_index: () => null,
};

export const refusalOf = (message: string, code?: string | null, remedy: RemedyInfo | null = null): Refusal =>
  new Refusal(message, code ?? undefined, remedy && OFFERS[remedy.action](remedy.subject), remedy);
