/** Writes docs/commands.md from the registry: `make generated`. It fails when that page is stale. */

import { expect, test } from "vitest";

import "../../workspaces";
import { allCommands } from "./index";

const OPENING = `# Terminal commands

<!-- Generated from the page's registry by \`make generated\`. -->

Backtick opens the terminal, Tab completes, and \`help <command>\` prints these same entries. A script runs one with
\`await rikugan.exec(line)\`. [Explore](explore.md), [Chat](chat.md), [Probe](probe.md), [Prune](prune-workspace.md) and [Diff](diff-workspace.md) explain what they show.
`;

const entry = ({ name, usage, summary }: { name: string; usage: string; summary: string }): string =>
  `### ${name}\n\n\`\`\`\n${usage}\n\`\`\`\n\n${summary.replaceAll("<", "\\<")}\n`;

test("the manual's list of commands is the registry's", async () => {
  const commands = allCommands();
  const groups = [...new Set(commands.map((command) => command.group))];
  const sections = groups.flatMap((group) => [
    `## ${group}\n`,
    ...commands.filter((command) => command.group === group).map(entry),
  ]);
  expect(commands.length).toBeGreaterThan(50);
  await expect([OPENING, ...sections].join("\n")).toMatchFileSnapshot("../../../../docs/commands.md");
});
