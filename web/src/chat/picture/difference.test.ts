import { expect, test } from "vitest";

import { differences, recut } from "./difference";

const marked = (pieces: { text: string; differs: boolean }[]) =>
  pieces.map(({ text, differs }) => (differs ? `[${text}]` : text)).join("");

test("only the words that the other reply lacks are marked, and no text is lost", () => {
  expect(marked(differences("It is Rome, in Italy.\n", "It is Paris, in France.\n"))).toBe(
    "It is[ Rome], in[ Italy].\n",
  );
  expect(marked(differences("a c 🧪", "a b c 🧪"))).toBe("a c 🧪");
  expect(marked(differences("a", ""))).toBe("[a]");
});

test("two long replies with little in common differ from where they part", () => {
  expect(marked(differences("a" + " b".repeat(600), "a" + " c".repeat(600)))).toBe("a" + "[ b]".repeat(600));
});

test("marks carry over to tokens", () => {
  expect(marked(recut(differences("in Rome.", "in Paris."), ["in", " Ro", "", "me", "."]))).toBe("in[ Ro][me].");
});
