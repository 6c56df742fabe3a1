/** The state of the indexes, which say what neurons and features respond to. Explore and Chat share it. */

import * as z from "zod/mini";

import type * as Wire from "../../api/messages.generated";
import type { Query } from "../../api/queries";
import { field, group, index, list, maybe, message } from "../../shell/state/fields";

/** An index that is being built. It is kept, so that a reload takes it up again. */
const building = z.object({
  id: z.string(),
  fingerprint: z.string(),
  site: maybe(z.string()),
  dictionary: maybe(z.string()),
  corpus: z.object({ source: z.string(), window: index, windows: index }),
});

export const saved = z.object({
  features: group({
    /** Whether the Features view covers Explore's scene. */
    open: field(z.boolean(), false),
    /** An index's id; `unit` is one of its units. */
    index: maybe(z.string()),
    unit: maybe(index),
    query: field(z.string(), ""),
    building: maybe(building),
    /** The latest build of each index that this tab made, for its script. */
    built: list(message<Wire.TaskStep>({ model: z.string(), job: z.looseObject({ id: z.string() }) })),
  }),
});

export const transient = {
  indexAnswers: {} as { [S in Slot]?: Answer<Values[S]> },
  indexing: null as Wire.JobStatus | null,
  /** Why the last build failed, and what it was of. */
  indexFailure: null as { of: string; problem: string; canRebuild: boolean } | null,
};

declare module "../../shell/state/store" {
  interface Work extends z.infer<typeof saved> {}
  interface State extends Readonly<typeof transient> {}
}

export type FeaturesWork = z.infer<typeof saved.shape.features>;
export type Building = z.infer<typeof building>;

/** What the page asks the server for. `card` is the picked unit's, and `neuron` that of the inspector's neuron. */
export interface Values {
  indexes: Wire.IndexEntry[];
  dictionaries: Wire.DictionaryEntry[];
  found: Wire.UnitSummary[];
  /** The tokens of the text that is searched for. */
  spelling: string[];
  active: Wire.ActiveUnits;
  card: Wire.UnitCard;
  neuron: Wire.UnitCard;
}
export type Slot = keyof Values;

export interface Question<T> extends Query<T> {
  /** What it is about. An older answer on the same subject may stay on show, without what has moved on. */
  subject: string;
  /** For as much as can be had, if `fetch` fails. */
  fallback?: Query<T>["fetch"];
}

export interface Answer<T> {
  subject: string;
  key: string;
  value: T | null;
  problem: string | null;
}
