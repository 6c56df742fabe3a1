/** The server's texts: uploading and naming one, and the verbs of `prune` that choose or delete one. */

import { bytes, plural } from "../../charts/text";
import type { CorpusEntry } from "../../api/messages.generated";
import { Refusal } from "../../api/source";
import { act, corpusFor, isUsualText, openBench, requireBench, SAMPLED, usualText } from "../state/acting";
import { listCorpora } from "../state/sync";
import { forget as forgetFindings } from "../state/measuring";
import type { Corpus, Input } from "../state/types";
import { requireModel, server } from "../../shell/state/sources";
import { getState, setState } from "../../shell/state/store";
import { wholeIn } from "../../shell/commands/arguments";
import { didYouMean } from "../../shell/commands/parser";
import type { Verb } from "./pruneWork";

const corpusText = ({ name, window, windows, healWindows }: Corpus): string =>
  `${name}: ${plural(windows, "window")} of ${window} tokens are measured, and up to ${healWindows} after them heal.`;

export async function putCorpus(file: Blob, name: string): Promise<CorpusEntry> {
  const entry = await server().json("PUT /corpora", { name, body: file });
  await listCorpora();
  return entry;
}

export async function uploadCorpus(file: Blob, name: string, input: Input): Promise<string> {
  await openBench();
  const entry = await putCorpus(file, name);
  return corpusText(act({ type: "corpus", corpus: corpusFor(requireModel(), entry) }, input).corpus);
}

export async function corpusNamed(name: string): Promise<Pick<Corpus, "source" | "name">> {
  if (isUsualText(name)) return usualText(getState().status?.model);
  const listed = await listCorpora();
  const found = listed.find(({ source }) => source === name) ?? listed.findLast((entry) => entry.name === name);
  if (found) return found;
  const names = listed.map((entry) => entry.name);
  throw new Refusal(`There is no corpus "${name}".${didYouMean(name, names)} \`prune corpus\` lists them.`);
}

const corpus: Verb = async (args, { corpus: now }, input) => {
  const name = args.left ? args.text("a corpus") : null;
  args.end();
  const [window, windows, healWindows] = ["window", "windows", "heal_windows"].map((flag) => args.flag(flag));
  if ([name, window, windows, healWindows].every((given) => given === null || given === undefined)) {
    const usual = usualText(getState().status?.model).source;
    const line = ({ source, name, size_bytes }: CorpusEntry) =>
      source === SAMPLED
        ? `${usual === now.source ? "*" : " "} ${usual}`
        : `${source === now.source ? "*" : " "} ${name}  ${bytes(size_bytes ?? 0)}`;
    return [...(await listCorpora()).map(line), corpusText(now)].join("\n");
  }
  const model = requireModel();
  const longest = Math.min(32_768, model.context_length ?? Infinity);
  const size = window === undefined ? undefined : wholeIn(window, "--window", 2, longest);
  const usual =
    name !== null ? corpusFor(model, await corpusNamed(name), size) : size ? corpusFor(model, now, size) : now;
  const chosen = {
    ...usual,
    windows: wholeIn(windows ?? String((name === null ? now : usual).windows), "--windows", 1, 4096),
    healWindows: wholeIn(healWindows ?? String(usual.healWindows), "--heal_windows", 1, 4096),
  };
  // Its file may have changed since. If not, the server answers at once.
  if (name !== null) forgetFindings(({ state }) => state === "done");
  return corpusText(act({ type: "corpus", corpus: chosen }, input).corpus);
};

const forget: Verb = async (args, _, input) => {
  const { source, name } = await corpusNamed(args.text("an uploaded text"));
  args.end();
  if (getState().corpora.find((entry) => entry.source === source)?.kind !== "upload")
    throw new Refusal(`${name} was not uploaded, and only an upload can be deleted from the page.`);
  setState({ corpora: await server().json("DELETE /corpora", { source }) });
  const deleted = `Deleted the server's copy of ${name}.`;
  if (requireBench().corpus.source !== source) return deleted;
  const sampled = corpusFor(requireModel(), await corpusNamed(SAMPLED));
  return `${deleted}\n${corpusText(act({ type: "corpus", corpus: sampled }, input).corpus)}`;
};

export const CORPUS_VERBS = { corpus, forget };
