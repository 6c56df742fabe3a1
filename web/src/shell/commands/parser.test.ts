import fc from "fast-check";
import { expect, test } from "vitest";

import { quote } from "../../charts/text";
import { Refusal } from "../../api/source";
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

const SEEDED = { seed: 9, numRuns: 2000 };
const awkward = fc.constantFrom(...`"\\ \n'“”‘’\x1b\b\u2028\u00a0a`, "--seed", "\\u0041", "\\u12", "\ud83e");
const anyText = fc.string({ unit: fc.oneof(awkward, awkward, fc.string({ unit: "binary", maxLength: 1 })) });

test("whatever a control quotes is read back exactly, and never as a flag", () => {
  const readBack = fc.property(fc.array(anyText), (all) => {
    const words = split(all.map(quote).join(" "));
    expect(words).toEqual(all.map((text) => ({ text, quoted: true })));
    expect(new Arguments(words, { seed: "value" }, "usage").left).toBe(all.length);
  });
  fc.assert(readBack, SEEDED);
});

test("any line is split into words, or refused", () => {
  const splits = fc.property(anyText, (line) => {
    let words;
    try {
      words = split(line);
    } catch (error) {
      return error instanceof Refusal;
    }
    return words.every(({ text, quoted }) => quoted || (/^\S+$/.test(text) && line.includes(text)));
  });
  fc.assert(splits, SEEDED);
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
