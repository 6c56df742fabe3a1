/** Checked by tsc, and never run: each of these requests must fail to compile. */

import type { LiveSource } from "./live";

export const mistakes = (live: LiveSource): Promise<unknown>[] => [
  // @ts-expect-error: there is no such route
  live.json("GET /model"),
  // @ts-expect-error: the route has no such method
  live.json("DELETE /models"),
  // @ts-expect-error: the path's parameter is missing
  live.json("POST /models/{model_id}/load"),
  // @ts-expect-error: there is no such parameter
  live.json("GET /tokens", { text: "a", most: 1 }),
  // @ts-expect-error: the body's field has another type
  live.json("PUT /indexes/{key}/units/{unit}/label", { key: "a", unit: 1, body: { text: 1 } }),
];
