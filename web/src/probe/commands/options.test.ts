import { expect, test } from "vitest";

import type { MethodInfo, OptionInfo } from "../../api/messages.generated";
import { spelledOptions } from "../state/request";
import { Arguments } from "../../shell/commands/arguments";
import { flagsOf, readOption } from "./options";
import { split } from "../../shell/commands/parser";

const option = (kind: OptionInfo["kind"], name: string = kind): OptionInfo => ({
  name,
  kind,
  default: null,
  choices: ["z"],
  help: "",
  placeholder: "",
  advanced: false,
});

test("lists take ranges with both ends, and positions take a name", () => {
  expect(readOption(option("integers"), "0, 4-6 -1")).toEqual([0, 4, 5, 6, -1]);
  expect(readOption(option("positions"), "-1")).toEqual([-1]);
  expect(readOption(option("positions"), "subject")).toBe("subject");
});

test.each([
  ["integers", "6-4"],
  ["integers", "0-999999999"],
  ["integers", "1,"],
  ["integer", "1.5"],
  ["numbers", "1,x"],
  ["choice", "q"],
] as const)("%s refuses %s", (kind, text) => {
  expect(() => readOption(option(kind), text)).toThrow(`--${kind}`);
});

test("the command that the form echoes reads back as the same options", () => {
  const given = { text: '--a "b" ', numbers: [-2, 1e-7], switch: true, integers: [3], choice: "z" };
  const options = Object.keys(given).map((kind) => option(kind as OptionInfo["kind"]));
  const args = new Arguments(split(spelledOptions({ options } as MethodInfo, given)), flagsOf(options), "");
  expect(Object.fromEntries(options.map((each) => [each.name, readOption(each, args.flag(each.name) ?? "?")]))).toEqual(
    given,
  );
});
