import { expect, test } from "vitest";

import { csvCell } from "../explore/charts";
import { PALETTES } from "./palettes";
import { colourOf, Mark, markOf, placeOf, type Scale, valueAt } from "./scale";
import { robustRange, strongest } from "./statistics";
import { number } from "./text";

const linear: Scale = {
  quantity: "",
  units: "",
  low: 0,
  high: 10,
  mapping: "linear",
  palette: "magma",
  contrast: 1,
  threshold: 0,
};

test("colour is palette(x^γ)", () => {
  expect(colourOf({ ...linear, contrast: 2 }, 5)).toEqual(PALETTES.magma[64]);
  expect(placeOf({ ...linear, mapping: "log", low: 1, high: 100 }, 10)).toBeCloseTo(0.5);
  expect(valueAt({ ...linear, mapping: "log", low: 1, high: 100 }, 0.5)).toBeCloseTo(10);
});

test("signed data is diverging, and γ bends each side alike", () => {
  const signed: Scale = { ...linear, low: -10, mapping: "signed", contrast: 2 };
  expect([-5, 0, 5].map((value) => colourOf(signed, value))).toEqual(
    [96, 128, 159].map((index) => PALETTES.diverging[index]),
  );
});

test("clipped, masked, NaN and hidden cells each have their own mark", () => {
  const marks = [5, 11, -Infinity, NaN, 1, null].map((value) => markOf({ ...linear, threshold: 2 }, value));
  expect(marks).toEqual([Mark.value, Mark.clipped, Mark.masked, Mark.nan, Mark.hidden, Mark.hidden]);
});

test("a range ignores outliers, and pooling never hides a NaN", () => {
  expect(robustRange([1e9, NaN, ...Array.from({ length: 199 }, (_, index) => index)], 0.01)).toEqual([2, 197]);
  expect(
    [
      [1, -7, -Infinity],
      [9, NaN, 1],
    ].map((values) => strongest(0, 3, (index) => values[index])),
  ).toEqual([1, 1]);
});

test("numbers keep their size, and text never becomes a formula", () => {
  expect([100000.4, 0.000123456, 2753.2, null].map((value) => number(value, 3))).toEqual([
    "100000",
    "1.23e-4",
    "2753",
    "NaN",
  ]);
  expect(["=1+1", " -2", 'a"b', -2, -Infinity].map(csvCell)).toEqual([`"'=1+1"`, `"' -2"`, '"a""b"', "-2", ""]);
});
