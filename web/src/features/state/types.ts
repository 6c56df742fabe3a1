/** The state of the indexes, which say what neurons and features respond to. Explore and Chat share it. */

import type * as Wire from "../../api/messages.generated";

/** An index that is being built. It is kept, so that a reload takes it up again. */
export interface Building {
  id: string;
  fingerprint: string;
  site: string | null;
  dictionary: string | null;
  corpus: { source: string; window: number; windows: number };
}

export interface FeaturesWork {
  /** Whether the Features view covers Explore's scene. */
  open: boolean;
  /** An index's id; `unit` is one of its units. */
  index: string | null;
  unit: number | null;
  query: string;
  building: Building | null;
}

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

export interface Question {
  /** What it is about. An older answer on the same subject may stay on show, without what has moved on. */
  subject: string;
  key: string;
  /** The first that the server answers. */
  paths: string[];
}

export interface Answer<T> extends Omit<Question, "paths"> {
  value: T | null;
  problem: string | null;
}

export interface FeaturesState {
  indexAnswers: { [S in Slot]?: Answer<Values[S]> };
  /** Raised when an index may have changed on disk. */
  indexEdition: number;
  indexing: Pick<Wire.IndexUpdate, "done" | "total" | "detail"> | null;
  /** Why the last build failed, and what it was of. */
  indexFailure: { of: string; problem: string } | null;
}

export const FRESH_FEATURES: FeaturesWork = { open: false, index: null, unit: null, query: "", building: null };

export const IDLE_FEATURES: FeaturesState = { indexAnswers: {}, indexEdition: 0, indexing: null, indexFailure: null };
