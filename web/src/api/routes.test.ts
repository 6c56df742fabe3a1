import { expect, test } from "vitest";

import { spell } from "./routes";

test("a parameter goes into the path or the query as text that can't change the route, and a null is left out", () => {
  expect(spell("GET /indexes/{key}/search", { key: "../a b?", q: "x&most=1", most: 0, model: null })).toEqual({
    method: "GET",
    path: "indexes/..%2Fa%20b%3F/search?q=x%26most%3D1&most=0",
    body: undefined,
  });
  expect(spell("PUT /images", { body: "data" })).toEqual({ method: "PUT", path: "images", body: "data" });
});
