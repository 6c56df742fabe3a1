/** Commands that keep a tab's work on the server, and bring it back. */

import { bytes, plural } from "../../charts/text";
import type { Investigation, InvestigationEntry } from "../../api/messages.generated";
import { Refusal } from "../../api/source";
import { IDLE_CHAT } from "../../chat/state/types";
import { refreshLists } from "../state/opening";
import { NO_OUTCOMES } from "../../probe/state/types";
import { requireIdle, restore, showRun } from "../../explore/state/recordings";
import { parseWork, storage, workOf } from "../state/saved";
import { recordingIds } from "../../explore/state/select";
import { server } from "../state/sources";
import { getState, setState, type Work } from "../state/store";
import { requireLoaded } from "./arguments";
import type { Command } from "./registry";

const group = "Keep";
const NUMBERS_LEFT_OUT =
  "\nProbe's numbers are not saved. `result again` makes them again, and `export result` downloads them.";

/** When the file that this tab last saved or opened was written. Saving over a later one would lose another's work. */
const lastSeen = (name: string) => storage("sessionStorage", `investigation ${getState().sourceName} ${name}`);

function contents({ runs, chat, probe }: Work): string {
  const chats = chat.earlier.length + (chat.turns.length ? 1 : 0);
  const probes = probe.entries.length ? `, with the settings of ${plural(probe.entries.length, "probe")}` : "";
  return plural(runs.length, "run") + (chats ? ` and ${plural(chats, "chat")}` : "") + probes;
}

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
      const query = new URLSearchParams({ replace: String(args.flag("replace") !== undefined) });
      const seen = lastSeen(name).read();
      if (getState().investigation === name && typeof seen === "number") query.set("over", String(seen));
      const body: Investigation = { recordings, page: { ...workOf(getState()), investigation: name } };
      const saved = await live.json<InvestigationEntry>(
        "PUT",
        `investigations/${encodeURIComponent(name)}?${query}`,
        body,
      );
      lastSeen(name).write(saved.modified);
      setState({ investigation: name });
      await refreshLists();
      const numbers = getState().probe.entries.length ? NUMBERS_LEFT_OUT : "";
      return `Saved ${contents(getState())} as ${saved.name} (${bytes(saved.size_bytes)}). \`open ${name}\` brings them back.${numbers}`;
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
      const listed = await server().json<InvestigationEntry[]>("GET", "investigations");
      const work = parseWork(
        (await server().json<Investigation>("POST", `investigations/${encodeURIComponent(name)}/open`)).page,
      );
      const run = work?.runs.find((each) => each.number === work.run);
      if (!work || !run)
        throw new Refusal(
          `The investigation ${name} is damaged: its list of runs can't be read. Restore it from a copy.`,
        );
      await showRun(run, "keep", ({ flights }) => ({
        ...work,
        ...IDLE_CHAT,
        ...NO_OUTCOMES,
        investigation: name,
        loaded: null,
        flights: flights + 1,
      }));
      lastSeen(name).write(listed.find((entry) => entry.name === name)?.modified ?? null);
      const needed =
        run.model === getState().status?.model?.id ? "" : ` To edit or run more, first \`load ${run.model}\`.`;
      return `Opened ${name}: ${contents(work)}.${needed}`;
    },
  },
];
