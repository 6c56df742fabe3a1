/** Chat's form of the command `export`. */

import type { ChatExport } from "../../api/messages.generated";
import { downloadFrom, fileName } from "../../shell/commands/files";
import { requireIdle, restore } from "../../shell/state/recordings";
import { server } from "../../shell/state/sources";
import { getState } from "../../shell/state/store";
import type { Exporter } from "../../shell/workspaces";
import { answeredAbout } from "../../why/state/select";
import { requireChat } from "../state/select";
import { LENS_IDS } from "../state/types";

export const chatExporter: Exporter = {
  name: "chat",
  async run(args) {
    args.end();
    server();
    const { reply: shown } = requireChat(getState());
    requireIdle();
    const turns = getState().chat.turns.map(({ user, images, chosen, replies }) => ({
      user,
      images: images ?? null,
      chosen,
      replies: replies.map(({ recording, kind, label, parent, position }) => ({
        recording,
        kind,
        label,
        parent,
        position,
      })),
    }));
    const recordings = turns.flatMap((turn) => turn.replies.map(({ recording }) => recording));
    for (const recording of recordings) await restore(recording);
    const body: ChatExport = { turns, lenses: [...LENS_IDS], whys: answeredAbout(getState(), recordings) };
    return downloadFrom(`${fileName(shown.model)}-chat-${shown.recording}.html`, "POST /export/chat", { body });
  },
};
