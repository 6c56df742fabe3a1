/** The check on the indexes' work as it comes back from storage. */

import * as z from "zod/mini";

import { FRESH_FEATURES } from "./types";

const count = z.int().check(z.minimum(0));
const text = z.nullable(z.string());

const building = z.object({
  id: z.string(),
  fingerprint: z.string(),
  site: text,
  dictionary: text,
  corpus: z.object({ source: z.string(), window: count, windows: count }),
});

export const featuresSchema = z._default(
  z.object({
    open: z.boolean(),
    index: text,
    unit: z.nullable(count),
    query: z.string(),
    building: z.nullable(building),
  }),
  FRESH_FEATURES,
);
