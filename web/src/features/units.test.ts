import { expect, test } from "vitest";

import { promptOf } from "./units";

const upTo = (peak: number, ...tokens: string[]) =>
  promptOf({
    tokens,
    peak,
    activations: tokens.map((_, at) => (at ? 1 : null)),
    activation: 1,
    window: 0,
    position: 0,
  });

test("an example runs as the text that it was made of, up to its peak", () => {
  expect(upTo(3, "<s>", " “(1/2)", "“(2/2)", "a(1/2)", " later")).toBe("<s> “a(1/2)");
  expect(upTo(1, "The", " end")).toBe("The end");
});

test("an example with stray bytes or an image can't be run", () => {
  expect([upTo(1, "<0x9C>a", "b"), upTo(1, "▦0,1", "b")]).toEqual([null, null]);
});
