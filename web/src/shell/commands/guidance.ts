/** Help, and the terminal's own commands. */

import { getState } from "../state/store";
import { allCommands, type Command, findCommand, print } from "./registry";

const common = { group: "Help", unlogged: true, immediate: true };

export const guidanceCommands: Command[] = [
  {
    ...common,
    name: "help",
    usage: "help [command]",
    summary: "List the commands, or explain one.",
    complete: (typed) => (typed.length ? [] : allCommands().map((command) => command.name)),
    run(args) {
      const asked = args.left ? findCommand(args.next("a command")) : null;
      args.end();
      if (asked) return `${asked.usage}\n${asked.summary}`;
      const groups = [...new Set(allCommands().map((command) => command.group))];
      const names = (group: string) =>
        allCommands().flatMap((command) => (command.group === group ? [command.name] : []));
      return [
        ...groups.map((group) => `${group.padEnd(9)}${names(group).join(" ")}`),
        "`help <command>` explains one. Tab completes.",
      ].join("\n");
    },
  },
  {
    ...common,
    name: "log",
    usage: "log",
    summary: "List what was done in this tab, and by what: the terminal, a click, a key or a script.",
    run(args) {
      args.end();
      return (
        getState()
          .log.map(({ line, actor, ok }) => `${actor.padEnd(9)}${line}${ok ? "" : "  (failed)"}`)
          .join("\n") || "Nothing yet."
      );
    },
  },
  {
    ...common,
    name: "clear",
    usage: "clear",
    summary: "Empty the terminal.",
    run(args) {
      args.end();
      print({ kind: "clear" });
      return "";
    },
  },
];
