/** Commands that keep a tab's work on the server, and bring it back. */

import { bytes } from "../../charts/text";
import type { TabState } from "../../api/messages.generated";
import { Refusal } from "../../api/source";
import { openWork, refreshLists } from "../state/opening";
import { recordingIds, requireIdle, restore } from "../state/recordings";
import { parseWork, storage, workOf } from "../state/saved";
import { server } from "../state/sources";
import { getState, setState, type Work } from "../state/store";
import { requireLoaded } from "./arguments";
import type { Command } from "./registry";
import { parts } from "../workspaces";

const group = "Keep";

/** When the file that this tab last saved or opened was written. Saving over a later one would lose another's work. */
const lastSeen = (name: string) => storage("sessionStorage", `investigation ${getState().sourceName} ${name}`);

const contents = (work: Work): string =>
  new Intl.ListFormat("en").format(parts.flatMap((part) => part.summary?.(work) ?? []));

export const investigationCommands: Command[] = [
  {
    name: "save",
    group,
    usage: "save <name> [--replace]",
    summary:
      "Keep this tab's prompts, edits, branches, chats and plans on the server, across restarts. Of Probe's results it keeps the settings, not the numbers.",
    flags: { replace: "switch" },
    complete: (typed, { investigations }) => (typed.length ? [] : investigations),
    async run(args) {
      const name = args.text("a name");
      args.end();
      const live = server();
      requireLoaded();
      const recordings = recordingIds(getState());
      for (const id of recordings) await restore(id).catch(() => undefined);
      const seen = lastSeen(name).read();
      const over = getState().investigation === name && typeof seen === "number" ? seen : null;
      const body: TabState = { recordings, page: { ...workOf(getState()), investigation: name } };
      const saved = await live.json("PUT /investigations/{name}", {
        name,
        replace: args.flag("replace") !== undefined,
        over,
        body,
      });
      lastSeen(name).write(saved.modified);
      setState({ investigation: name });
      await refreshLists();
      return `Saved ${contents(getState())} as ${saved.name} (${bytes(saved.size_bytes)}). \`open ${name}\` brings them back.`;
    },
  },
  {
    name: "open",
    group,
    usage: "open [<name>]",
    summary: "Open a saved investigation in place of this tab's work, or list them.",
    complete: (typed, { investigations }) => (typed.length ? [] : investigations),
    async run(args) {
      if (!args.left) {
        await refreshLists();
        return getState().investigations.join("\n") || "Nothing is saved yet. Use: save <name>";
      }
      const name = args.text("a name");
      args.end();
      requireIdle();
      const listed = await server().json("GET /investigations");
      const work = parseWork((await server().json("POST /investigations/{name}/open", { name })).page);
      if (!work)
        throw new Refusal(`The investigation ${name} is damaged: its work can't be read. Restore it from a copy.`);
      await openWork({ ...work, investigation: name });
      lastSeen(name).write(listed.find((entry) => entry.name === name)?.modified ?? null);
      const model = getState().loaded?.info.model.id;
      const needed =
        !model || model === getState().status?.model?.id ? "" : ` To edit or run more, first \`load ${model}\`.`;
      return `Opened ${name}: ${contents(work)}.${needed}`;
    },
  },
];
