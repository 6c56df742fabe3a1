/** Groups of a why's parts. A part is in at most one. */

import type { NodeGroup } from "../../api/messages.generated";
import { Refusal } from "../../api/source";
import { plural } from "../../charts/text";
import type { Arguments } from "../../shell/commands/arguments";
import { getState, setState } from "../../shell/state/store";
import { groupKey, partName } from "../names";
import { withAsked, withWhy } from "../state/select";
import { type Answered, groupNamed, nodeIn, onePartIn, requireAnswered } from "./shown";

export const MOST_GROUP_CHARACTERS = 40;

function nameIn(text: string): string {
  const name = text.trim();
  if (!name || [...name].length > MOST_GROUP_CHARACTERS)
    throw new Refusal(`A group's name has 1 to ${MOST_GROUP_CHARACTERS} characters.`);
  return name;
}

function keep({ asked }: Answered, groups: NodeGroup[]): void {
  setState((state) => withAsked(state, asked.number, { groups: groups.filter(({ nodes }) => nodes.length) }));
}

const without = (groups: NodeGroup[], names: string[]): NodeGroup[] =>
  groups.map(({ name, nodes }) => ({ name, nodes: nodes.filter((node) => !names.includes(node)) }));

function rename(shown: Answered, from: NodeGroup, name: string): string {
  if (shown.groups.some((other) => other.name === name && other !== from))
    throw new Refusal(`There is a group "${name}" already.`);
  keep(
    shown,
    shown.groups.map((each) => (each === from ? { ...each, name } : each)),
  );
  if (getState().why.node === groupKey(from.name)) setState((state) => withWhy(state, { node: groupKey(name) }));
  return "";
}

export function group(args: Arguments): string {
  const shown = requireAnswered();
  const [name, renamed] = [nameIn(args.next("a name for the group")), args.flag("name")];
  if (renamed !== undefined) return (args.end(), rename(shown, groupNamed(shown, name), nameIn(renamed)));
  const nodes = args.left ? [] : [onePartIn(args, shown)];
  while (args.left) nodes.push(nodeIn(args, shown));
  if (nodes.some(({ part }) => part.kind === "answer")) throw new Refusal("The answer stays a node of its own.");
  const added = [...new Set(nodes.map(({ part }) => partName(part)))];
  const others = without(shown.groups, added);
  const own = others.find((each) => each.name === name);
  const members = [...(own?.nodes ?? []), ...added];
  keep(shown, [...others.filter((each) => each !== own), { name, nodes: members }]);
  return `Group "${name}" has ${plural(members.length, "part")}.`;
}

/** Takes a whole group apart, or only the parts that are named out of it. */
export function ungroup(args: Arguments): string {
  const shown = requireAnswered();
  const found = groupNamed(shown, args.next("a group's name"));
  const named: string[] = [];
  while (args.left) named.push(partName(nodeIn(args, shown).part));
  const stranger = named.find((name) => !found.nodes.includes(name));
  if (stranger) throw new Refusal(`${stranger} is not in the group "${found.name}".`);
  keep(shown, without(shown.groups, named.length ? named : found.nodes));
  return "";
}
