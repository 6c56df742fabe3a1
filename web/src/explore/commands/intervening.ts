/** Making a change and telling what it did: to the run on show, or to the reply on show. */

import { layerRanges, percent, visible } from "../../charts/text";
import { isWithheld, nameIn, type Place, requireChat, stackingNote } from "../../chat/state/select";
import type { Changed } from "../../chat/state/speaking";
import type { Reply } from "../../chat/state/types";
import { detailsSettled } from "../state/details";
import { describeEdit, requireRun, setEdits } from "../state/editing";
import { predictionsAt } from "../state/select";
import { getState } from "../../shell/state/store";
import type { PageEdit } from "../state/types";
import type { Track } from "../../shell/state/track";
import type { Arguments } from "../../shell/commands/arguments";
import { replyText } from "../../chat/commands/chat";
import { nextTokens } from "./running";
import { positionIn, requireTrack } from "../../shell/commands/timeline";
import { embeds } from "../../shell/state/traits";

/** `everywhere` says where it applies, if it names no positions. */
export async function layEdit(edit: PageEdit, everywhere = "at every token"): Promise<string> {
  await detailsSettled();
  // Scaling twice scales again. Any other edit would only be listed twice.
  const at = (spec: PageEdit["spec"]) => JSON.stringify(spec?.positions ?? null);
  const twin = ({ text, spec }: PageEdit) => text === edit.text && at(spec) === at(edit.spec);
  if (edit.spec?.op !== "scale" && requireRun().edits.some(twin))
    return `This run has that edit already: ${describeEdit(edit)}.`;
  const before = predictionsAt(getState())?.[0];
  await setEdits([...requireRun().edits, edit]);
  await detailsSettled();
  const was = before ? `\nBefore: ${visible(before.token)} ${percent(before.prob)}` : "";
  const now = embeds(getState().loaded?.info.model) ? "" : `\nNow: ${nextTokens(3)}`;
  return `Edit: ${describeEdit(edit)}${edit.spec?.positions ? "" : `, ${everywhere}`}.${was}${now}`;
}

/**
 * At the last token there is nothing left to change, so a change from there begins with the turn. As in the library,
 * that is never position 0, whose huge stream the whole model leans on.
 */
export const changeFrom = ({ position, first, last }: Track): number =>
  position === last ? Math.min(Math.max(1, first), last) : position;

function verdict(reply: Reply, base: Place): string {
  const same = reply.text === base.reply.text && !isWithheld(getState(), reply);
  return same ? `the same as ${nameIn(base, base.reply)}.` : replyText(reply);
}

export async function changeReply(
  args: Arguments,
  label: string,
  make: (position: number) => Promise<Changed>,
): Promise<string> {
  const [track, token] = [requireTrack(), args.flag("token")];
  const position = token === undefined ? changeFrom(track) : positionIn(token, track);
  args.end();
  const base = requireChat(getState());
  const stacked = stackingNote(base);
  const { changed, control } = await make(position);
  return [
    `From token ${position} (${visible(track.tokenAt(position))}): ${label}.`,
    ...(changed.layers?.length ? [`It acts on ${layerRanges(changed.layers)}.`] : []),
    ...(stacked ? [`${stacked} \`reply ${parseInt(base.address)}.1\` goes back to the original.`] : []),
    `Changed: ${verdict(changed, base)}`,
    control ? `Control: ${verdict(control, base)}` : "No control was run.",
  ].join("\n");
}
