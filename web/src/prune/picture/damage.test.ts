import { expect, test } from "vitest";

import { lossText } from "./damage";

const induction = { kind: "induction", of: 12, best_before: 0.9, best_after: 0.1 };

test("lost heads are counted, and then named", () => {
  expect(lossText({ ...induction, removed: ["11.10"], weakened: [] })).toBe("lost 1 of 12 (head 11.10)");
  expect(lossText({ ...induction, removed: ["5.1", "5.5"], weakened: [] })).toBe("lost 2 of 12 (heads 5.1, 5.5)");
  expect(lossText({ ...induction, removed: [], weakened: [], of: 0 })).toBe("none found");
});

test("a kept head that no longer does its job is not passed over", () => {
  expect(lossText({ ...induction, removed: [], weakened: ["6.9"] })).toBe(
    "lost none of 12; 1 kept but under half as strong (head 6.9)",
  );
});
