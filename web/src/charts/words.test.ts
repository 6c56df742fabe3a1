import { expect, test } from "vitest";

import { chance } from "./words";

test("a probability is a percentage at every size", () => {
  expect([0.998, 1.23e-4, 8e-5, 4.1e-9, 0].map(chance)).toEqual(["99.8%", "0.0123%", "0.0080%", "4.1e-7%", "0%"]);
});
