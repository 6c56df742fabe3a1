/** The commands that a picture's cells stand for. */

import { spelled } from "./results/cells";
import type { Sheet } from "./results/sheet";
import { asWord } from "./state/request";
import type { Drawable } from "./state/select";

/** A cell as `cell` and `explore` take it, with its quantity if that isn't the one on show. */
export const cellWords = (shown: Drawable, sheet: Sheet, cell: number): string =>
  spelled(sheet, cell) +
  (sheet.quantity.name === shown.sheet?.quantity.name ? "" : ` --of ${asWord(sheet.quantity.name)}`);

/** The command that selects a cell. Empty where cells can't be selected. */
export const cellLine = (shown: Drawable, sheet: Sheet, cell: number): string =>
  shown.command === null ? "" : `${shown.command ?? "cell"} ${cellWords(shown, sheet, cell)}`;
