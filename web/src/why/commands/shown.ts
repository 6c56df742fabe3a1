/** What Why's commands act on: the why on show, and its parts by name. */

import type { NodeGroup, WhyReport } from "../../api/messages.generated";
import { offering, Refusal } from "../../api/source";
import type { Arguments } from "../../shell/commands/arguments";
import { getState } from "../../shell/state/store";
import { groupKey, partName, partNamed, titleOf } from "../names";
import { type Known, nodesOf } from "../state/nodes";
import { askedInView, groupsOf } from "../state/select";
import type { Asked, Progress } from "../state/types";

export interface Answered {
  asked: Asked;
  id: string;
  report: WhyReport;
  groups: NodeGroup[];
}

export function requireAsked(): Asked {
  const asked = askedInView(getState());
  if (!asked) throw offering("No why is on show.", "Ask why", "why");
  return asked;
}

export function requireAnswered(): Answered {
  const asked = requireAsked();
  const { id, report } = getState().whyAnswers[asked.number] ?? {};
  if (!id || !report) throw new Refusal("That why has no answer yet.");
  return { asked, id, report, groups: groupsOf(asked, report) };
}

/** "neuron 9.120@3" is two words, "token@2" one, and a feature's name three if it begins with its site. */
export function nodeIn(args: Arguments, { report }: Answered): Known {
  const word = args.next("a part, such as neuron 9.120@3").toLowerCase();
  const first = /hook_\w+$/.test(word) ? `${word} ${args.next("the word feature or error").toLowerCase()}` : word;
  const name = first.includes("@") ? first : `${first} ${args.next("its address and token, such as 9.120@3")}`;
  const [found, part] = [nodesOf(report).get(name), partNamed(name)];
  if (found) return found;
  if (!part) throw args.mistake(`"${name}" names no part. One is written as neuron 9.120@3, head 9.9@7 or token@2.`);
  throw new Refusal(`${partName(part)} is not among this why's parts. \`why nodes 60\` draws more of them.`);
}

export function groupNamed({ groups }: Answered, name: string): NodeGroup {
  const found = groups.find((group) => group.name === name);
  if (found) return found;
  const names = groups.map((group) => `"${group.name}"`).join(", ");
  throw new Refusal(`There is no group "${name}".${names ? ` There is ${names}.` : ""}`);
}

export interface Chosen {
  /** As `why.node` holds it. */
  key: string;
  nodes: Known[];
}

const membersOf = ({ report }: Answered, { name, nodes }: NodeGroup): Chosen => ({
  key: groupKey(name),
  nodes: nodes.flatMap((each) => nodesOf(report).get(each) ?? []),
});

/** A part, or `group <name>`. With no word left, what is selected. */
export function chosenIn(args: Arguments, shown: Answered): Chosen {
  if (args.peek()?.text.toLowerCase() === "group")
    return (args.next("group"), membersOf(shown, groupNamed(shown, args.text("the group's name"))));
  const key = getState().why.node ?? "";
  const [group, selected] = [shown.groups.find(({ name }) => groupKey(name) === key), nodesOf(shown.report).get(key)];
  if (!args.left && group) return membersOf(shown, group);
  const node = (!args.left && selected) || nodeIn(args, shown);
  return { key: partName(node.part), nodes: [node] };
}

export function onePartIn(args: Arguments, shown: Answered): Known {
  const { key, nodes } = chosenIn(args, shown);
  args.end();
  if (!nodes[0] || !partNamed(key)) throw new Refusal("That goes with one part, and this is a group.");
  return nodes[0];
}

/** What the terminal prints of an answer. Nothing for one that gave way to another. */
export function told({ report, state }: Progress): string {
  if (state === "paused") return "";
  const stopped = state === "cancelled" ? ["Stopped. `why again` goes on."] : [];
  if (!report) return stopped.join("");
  const culprits = report.proof?.culprits.map(partName) ?? [];
  const listed = culprits.slice(0, 12).join(", ") + (culprits.length > 12 ? `, and ${culprits.length - 12} more` : "");
  const notices = report.notices.filter(({ prominent }) => prominent).map(({ text }) => text);
  return [
    titleOf(report),
    ...report.sentences,
    ...(listed ? [`Culprits: ${listed}`] : []),
    ...notices,
    ...stopped,
  ].join("\n");
}
