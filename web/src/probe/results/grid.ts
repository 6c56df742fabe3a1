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
  cells: Int32Array;
}

export function extentOf({ axes, values }: Sheet): [rows: number, columns: number] {
  const columns = axes.at(-1)?.numbers.length ?? 1;
  return [values.length / columns, columns];
}

/** Where there are more cells than room, each box shows its largest, so that no finding is lost between pixels. */
export function pooled(
  sheet: Sheet,
  mostRows: number,
  mostColumns: number,
  [first, stop] = [0, extentOf(sheet)[1]],
): Grid {
  const [height, width] = extentOf(sheet);
  const rowGroup = Math.ceil(height / Math.max(1, Math.floor(mostRows)));
  const columnGroup = Math.ceil((stop - first) / Math.max(1, Math.floor(mostColumns)));
  const [rows, columns] = [Math.ceil(height / rowGroup), Math.ceil((stop - first) / columnGroup)];
  const cells = new Int32Array(rows * columns).map((_, box) => {
    const [row, column] = [Math.floor(box / columns) * rowGroup, first + (box % columns) * columnGroup];
    const cell = (k: number) =>
      Math.min(height - 1, row + Math.floor(k / columnGroup)) * width + Math.min(stop - 1, column + (k % columnGroup));
    const valueAt = (k: number) => sheet.values[cell(k)] ?? NaN;
    return cell(strongest(0, rowGroup * columnGroup, (k) => (Number.isNaN(valueAt(k)) ? -Infinity : valueAt(k))));
  });
  return { rows, columns, rowGroup, columnGroup, first, cells };
}

/** The `most` columns around a cell, in pages counted from the last column. */
export function pageOf(sheet: Sheet, cell: number | null, most: number): [first: number, stop: number] {
  const width = extentOf(sheet)[1];
  const stop = width - Math.floor((cell === null ? 0 : width - 1 - (cell % width)) / most) * most;
  return stop < most ? [0, Math.min(width, most)] : [stop - most, stop];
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
