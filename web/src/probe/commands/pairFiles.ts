/** Loading a file of pairs, and saying which of its columns is which. */

import { Refusal } from "../../api/source";
import { withPairs } from "../state/reducers";
import { type ColumnChoice, PAIR_PARTS } from "../state/types";
import { server } from "../../shell/state/sources";
import { getState, setState } from "../../shell/state/store";
import type { Arguments } from "../../shell/commands/arguments";
import type { RouteRequest } from "../../api/routes";

export const ANSWER_KINDS = ["auto", "text", "ids"] as const;

/** The file's own panel shows this refusal, beside the columns that may mend it. */
export class UnreadPairs extends Refusal {}

let latest = 0;

/** Puts the file's pairs in the form. Resolves to the notices about it. */
export async function readPairFile(file: Blob, name: string, chosen: ColumnChoice): Promise<string[]> {
  const [mine, request] = [++latest, { name, ...chosen, body: file } as RouteRequest<"PUT /probe/pair-file">];
  const { pairs, ...found } = await server().json("PUT /probe/pair-file", request);
  if (mine !== latest) throw new UnreadPairs(`${name} was read again meanwhile, or another file was.`);
  setState((state) => ({
    ...(found.problem === null && withPairs(state, pairs)),
    pairFile: { ...found, file, name, chosen },
    workspace: "probe",
    playing: false,
  }));
  if (found.problem !== null) throw new UnreadPairs(found.problem);
  return found.notices;
}

/** What a command's options say about the columns. */
export function columnChoice(args: Arguments): ColumnChoice {
  const answers = args.flag("answers");
  if (answers !== undefined && !ANSWER_KINDS.some((kind) => kind === answers))
    throw args.mistake(`--answers is one of ${ANSWER_KINDS.join(", ")}.`);
  const given = [...PAIR_PARTS, "answers"].map((name) => [name, args.flag(name)] as const);
  return Object.fromEntries(given.filter(([, value]) => value !== undefined));
}

export function requirePairFile() {
  const { pairFile } = getState();
  if (!pairFile) throw new Refusal("No file of pairs is open. Choose one with `pairs load`.");
  return pairFile;
}
