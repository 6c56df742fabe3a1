/** The command that builds, lists and chooses indexes. */

import { coverageText, fitText, indexTitle } from "../units";
import type { IndexEntry } from "../../api/messages.generated";
import { messageOf, Refusal } from "../../api/source";
import { build, type Recipe, stopBuilding, subjectOf } from "../state/building";
import { listIndexes, lookAgain } from "../state/sync";
import { chosenIndex, indexesOf, nameOf, neuronSite, nounOf, withFeatures } from "../state/select";
import { isUsualText, SAMPLED } from "../../prune/state/acting";
import { requireModel, server } from "../../shell/state/sources";
import { getState, setState, type State, until } from "../../shell/state/store";
import { type Arguments, type Flags, unitsIn, wholeIn } from "../../shell/commands/arguments";
import { didYouMean } from "../../shell/commands/parser";
import { corpusNamed } from "../../prune/commands/corpora";
import { type Command, print } from "../../shell/commands/registry";
import { TOWER } from "../../explore/state/editing";

const VERBS = ["list", "use", "build", "cancel"] as const;
const NONE_YET = "This model has no index yet. Build one in the Features view.";
const IMAGES = "images:";
export const MOST_WINDOWS = 4096;

/** Sampled text is slow to make, so it gets less. */
export const usualExtent = (source: string, { status }: Pick<State, "status">) => ({
  window: Math.min(isUsualText(source) ? 64 : 128, status?.model?.context_length ?? Infinity),
  windows: isUsualText(source) ? 32 : 200,
});

export const indexNames = (state: State): string[] => indexesOf(state).map((entry) => nameOf(state, entry));

/** By its site or its id. With no name, the one in use. */
export async function indexNamed(name: string | undefined): Promise<IndexEntry> {
  const found = (await listIndexes()).filter(({ id, site }) => name === undefined || [id, site].includes(name));
  const [entry, names] = [name === undefined ? chosenIndex(getState()) : found[0], indexNames(getState())];
  if (name !== undefined && found.length > 1)
    throw new Refusal(`${name} has ${found.length} indexes. Name one: ${found.map(({ id }) => id).join(", ")}.`);
  if (entry) return entry;
  if (!names.length) throw new Refusal(NONE_YET);
  throw new Refusal(`There is no index "${name}".${didYouMean(name ?? "", names)} \`index list\` lists them.`);
}

export const choose = (state: State, { id }: IndexEntry): Pick<State, "features"> =>
  withFeatures(state, { index: id, unit: id === state.features.index ? state.features.unit : null });

export const warningOf = ({ warning }: IndexEntry): string[] => (warning ? [`Warning: ${warning}`] : []);

const described = (entry: IndexEntry): string =>
  [
    `${indexTitle(entry)}, over ${coverageText(entry)}.${nounOf(entry) === "feature" ? ` ${fitText(entry)}.` : ""}`,
    ...warningOf(entry),
  ].join("\n");

async function list(): Promise<string> {
  lookAgain();
  const [all, state] = [await listIndexes(), getState()];
  const line = (entry: IndexEntry) => `${entry === chosenIndex(state) ? "*" : " "} ${entry.id}  ${described(entry)}`;
  return all.map(line).join("\n") || NONE_YET;
}

const indexable = (found: { name: string; is_set?: boolean }[]): string[] =>
  found.flatMap(({ name, is_set }) => (is_set ? [] : [name]));

async function dictionaryIn(args: Arguments): Promise<string> {
  if (args.left) return args.next("the dictionary's file");
  const names = indexable(await server().json("GET /dictionaries"));
  throw new Refusal(
    names.length
      ? `Give the dictionary's file. The server's --dir has:\n${names.join("\n")}`
      : "Give the dictionary's file. None was found in the server's --dir; `rikugan sae train` makes one.",
  );
}

async function readRecipe(args: Arguments): Promise<Recipe> {
  const model = requireModel();
  const word = args.next("what to index: layer <L>, dictionary <file>, or a site");
  const layer = word === "layer" ? args.index("layer", model.n_layers) : null;
  if (layer !== null) unitsIn(model, layer, "neuron");
  const dictionary = word === "dictionary" ? await dictionaryIn(args) : null;
  args.end();
  const [site, folder] = [dictionary !== null ? null : layer === null ? word : neuronSite(layer), args.flag("images")];
  if (folder !== undefined) {
    if (["corpus", "window", "windows"].some((name) => args.flag(name) !== undefined))
      throw args.mistake("A folder of images is read whole, so --images takes no --corpus, --window or --windows.");
    return { site, dictionary, corpus: { source: IMAGES + folder, window: 2, windows: 1 } };
  }
  if (!model.traits.reads_text || site?.startsWith(TOWER))
    throw new Refusal("That reads only images. Name a folder of them in the server's --dir, with --images.");
  const { source } = await corpusNamed(args.flag("corpus") ?? SAMPLED);
  const [usual, longest] = [usualExtent(source, getState()), Math.min(32_768, model.context_length ?? Infinity)];
  const corpus = {
    source,
    window: wholeIn(args.flag("window") ?? String(usual.window), "--window", 2, longest),
    windows: wholeIn(args.flag("windows") ?? String(usual.windows), "--windows", 1, MOST_WINDOWS),
  };
  return { site, dictionary, corpus };
}

async function start(args: Arguments): Promise<string> {
  const recipe = await readRecipe(args);
  const outcome = build(recipe, args.flag("rebuild") !== undefined).then((entry) =>
    entry ? `Indexed ${described(entry)}` : "Indexing stopped. What it had read is kept, and the same command goes on.",
  );
  if (args.flag("wait") !== undefined) return outcome;
  outcome.then(
    (text) => print({ kind: "result", text }),
    (error: unknown) => print({ kind: "error", text: messageOf(error) }),
  );
  return `Indexing ${subjectOf(recipe)} in the background. \`index cancel\` stops it.`;
}

function complete([verb, ...rest]: string[], state: State): readonly string[] {
  if (verb === undefined) return VERBS;
  if (rest.at(-1) === "--corpus") return state.corpora.map(({ source, name }) => (source === SAMPLED ? source : name));
  if (rest.join() === "dictionary") return indexable(state.indexAnswers.dictionaries?.value ?? []);
  return rest.length ? [] : verb === "use" ? indexNames(state) : verb === "build" ? ["layer", "dictionary"] : [];
}

export const indexCommand: Command = {
  name: "index",
  group: "Features",
  usage:
    "index [list] | index use <site or id> | index build layer <L> | dictionary <file> | <site> [--corpus NAME] [--window N] [--windows N] [--images FOLDER] [--rebuild] [--wait] | index cancel",
  summary:
    "List the model's indexes, choose one, or build one: it finds what each neuron of a site, or each feature of a dictionary in the server's --dir, responds to in a corpus, or in a folder of images. Building again resumes.",
  flagsFor: (first): Flags =>
    first?.toLowerCase() === "build"
      ? { corpus: "value", window: "value", windows: "value", images: "value", rebuild: "switch", wait: "switch" }
      : {},
  complete,
  async run(args) {
    const verb = args.left ? args.choice("an action", VERBS) : "list";
    if (verb === "build") return start(args);
    const name = verb === "use" ? args.next("an index's site or id") : undefined;
    args.end();
    if (verb === "list") return list();
    if (verb === "cancel") {
      if (!stopBuilding()) return "No index is being built.";
      await until(({ features, connection }) => !features.building || connection !== "open");
      return "";
    }
    const entry = await indexNamed(name);
    setState((state) => choose(state, entry));
    return described(entry);
  },
};
