import { expect, test } from "vitest";

import { quote } from "../picture/text";
import { Arguments, numberIn } from "./arguments";
import { didYouMean, split } from "./parser";

const texts = (line: string) => split(line).map((word) => word.text);

test.each([
  ['run "a  b"', ["run", "a  b"]],
  ["run “pasted text”", ["run", "pasted text"]],
  ["run 'it's here'", ["run", "it's here"]],
  ["run don't stop", ["run", "don't", "stop"]],
  [String.raw`run "a\n\"b\" C:\dir"`, ["run", 'a\n"b" C:\\dir']],
])("%s splits as a person would expect", (line, words) => expect(texts(line)).toEqual(words));

test("whatever a control quotes is read back exactly", () => {
  const pieces = ['"', "\\", " ", "\n", "'", "--seed", "\x1b", "\b", "🧪", "\\u0041", "”", "a"];
  for (const a of pieces)
    for (const b of pieces)
      for (const c of pieces) expect(texts(`run ${quote(a + b + c)} x`)).toEqual(["run", a + b + c, "x"]);
});

test("flags take either spelling, and a quoted flag is text", () => {
  const args = new Arguments(
    split('"--seed" --max-tokens=4 --seed -2'),
    { max_tokens: "value", seed: "value" },
    "usage",
  );
  expect([args.text("a prompt"), args.flag("max_tokens"), args.flag("seed")]).toEqual(["--seed", "4", "-2"]);
  expect(() => new Arguments(split("--constructor 1"), {}, "usage")).toThrow("no option");
});

test.each(["", "0x10", "1,5", "NaN", "1e999", "11"])("%j is not a number from 0 to 10", (text) => {
  expect(() => numberIn(text, "It", 0, 10)).toThrow("from 0 to 10");
});

test("a suggestion is made only when one is near", () => {
  expect(["paly", "gen", "xyzzy"].map((word) => didYouMean(word, ["play", "pause", "generate"]))).toEqual([
    " Did you mean `play`?",
    " Did you mean `generate`?",
    "",
  ]);
});
