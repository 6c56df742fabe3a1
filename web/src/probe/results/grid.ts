/** A sheet laid out as boxes: its last axis across, the others up, with the first layer at the bottom as in Explore. */

import { strongest } from "../../charts/statistics";
import { indicesOf } from "./cells";
import type { Sheet } from "./sheet";

export interface Grid {
  /** Of the boxes. */
  rows: number;
  columns: number;
  /** How many of the sheet's rows and columns a box stands for. */
  rowGroup: number;
  columnGroup: number;
  /** The sheet's column at the left edge. */
  first: number;
  /** The cell in each box, row by row from the bottom. */
  cells: Uint32Array;
}

export function extentOf({ axes, values }: Sheet): [rows: number, columns: number] {
  const columns = axes.at(-1)?.numbers.length ?? 1;
  return [values.length / columns, columns];
}

/** The finest boxes that there are: every cell, or those that the server chose of a result that is `paged`. */
function finest(sheet: Sheet) {
  const [overview, width] = [sheet.fetched?.overview, extentOf(sheet)[1]];
  const { row_group: tall = 1, column_group: wide = 1, first = 0, stop = width } = overview ?? {};
  const across = Math.ceil((stop - first) / wide);
  const cellIn = (row: number, column: number) => overview?.boxes[row * across + column] ?? row * across + column;
  return { tall, wide, first, stop, cellIn };
}

/** Where there are more cells than room, each box shows its largest, so that no finding is lost between pixels. */
export function pooled(sheet: Sheet, mostRows: number, mostColumns: number, page?: [number, number]): Grid {
  const held = finest(sheet);
  const [first, stop] = page ?? [held.first, held.stop];
  const [height, width] = [Math.ceil(extentOf(sheet)[0] / held.tall), Math.ceil((stop - first) / held.wide)];
  const tall = Math.ceil(height / Math.max(1, Math.floor(mostRows)));
  const wide = Math.ceil(width / Math.max(1, Math.floor(mostColumns)));
  const [rows, columns] = [Math.ceil(height / tall), Math.ceil(width / wide)];
  const cells = new Uint32Array(rows * columns).map((_, box) => {
    const [row, column] = [Math.floor(box / columns) * tall, (box % columns) * wide];
    const cell = (k: number) =>
      held.cellIn(
        Math.min(height - 1, row + Math.floor(k / wide)),
        first - held.first + Math.min(width - 1, column + (k % wide)),
      );
    const valueAt = (k: number) => sheet.values[cell(k)] ?? NaN;
    return cell(strongest(0, tall * wide, (k) => (Number.isNaN(valueAt(k)) ? -Infinity : valueAt(k))));
  });
  return { rows, columns, rowGroup: tall * held.tall, columnGroup: wide * held.wide, first, cells };
}

/** The `most` columns around a cell, in pages counted from the last column that is held. */
export function pageOf(sheet: Sheet, cell: number | null, most: number): [first: number, stop: number] {
  const { first, stop: end } = finest(sheet);
  const column = cell === null ? end - 1 : Math.min(end - 1, Math.max(first, cell % extentOf(sheet)[1]));
  const stop = end - Math.floor((end - 1 - column) / most) * most;
  return stop - most < first ? [first, Math.min(end, first + most)] : [stop - most, stop];
}

/** Which of the server's pages of words holds a cell. They are all as wide as the one that is held. */
export function pageNumberOf(sheet: Sheet, cell: number | null): number {
  const [{ first, stop }, width] = [finest(sheet), extentOf(sheet)[1]];
  return cell === null ? 0 : Math.floor((width - 1 - (cell % width)) / (stop - first));
}

export function rowLabel(sheet: Sheet, row: number): string {
  const indices = indicesOf(sheet, row * extentOf(sheet)[1]);
  return sheet.axes
    .slice(0, -1)
    .map((axis, place) => axis.labels[indices[place] ?? 0])
    .join(".");
}

/** The cell so many columns to the right and rows up, if there is one. */
export function neighbour(sheet: Sheet, cell: number, right: number, up: number): number | null {
  const [rows, columns] = extentOf(sheet);
  const [row, column] = [Math.floor(cell / columns) + up, (cell % columns) + right];
  return row >= 0 && row < rows && column >= 0 && column < columns ? row * columns + column : null;
}
