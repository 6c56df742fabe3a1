import { expect, test } from "vitest";

import { columnsOf } from "./alignment";

const rest = {
  clean_spans: { who: [1] },
  corrupt_spans: { who: [1, 2] },
  answer: [],
  wrong: [],
  notices: [],
  problem: null,
};
const columns = (clean: string, corrupt: string, sources: number[][] | null) =>
  columnsOf({ ...rest, clean: [...clean], corrupt: [...corrupt], sources }).map(
    (column) => `${column.clean.join("")}/${column.corrupt.join("")} ${column.mark}`,
  );

test("a token with no counterpart gets a column of its own, on either side", () => {
  expect(columns("aXc", "aYZc", [[0], [], [1], [2]])).toEqual(["0/0 same", "/1 unmatched", "1/2 differs", "2/3 same"]);
  expect(columns("aYZc", "aXc", [[0], [2], [3]])).toEqual(["0/0 same", "1/ unmatched", "2/1 differs", "3/2 same"]);
});

test("spans that are matched by their mean share a column", () => {
  expect(columns("aXWc", "aYZc", [[0], [1, 2], [1, 2], [3]])).toEqual(["0/0 same", "12/12 differs", "3/3 same"]);
});

test("prompts that can't be aligned are still shown whole", () => {
  expect(columns("ab", "a", null)).toEqual(["0/0 same", "1/ unmatched"]);
});
