/** The coronal cut: the stream after one layer, as a plane through the model with tokens across and dimensions in depth. */

import { paint, type Scale } from "../../charts/scale";
import { moments, range, strongest } from "../../charts/statistics";
import { number, signed, visible } from "../../charts/text";
import type { Batch } from "../../api/source";
import { frameEnd } from "../state/select";
import { CUT_DEPTH, pitchOf } from "./layout";
import { columnsOf, type ModelInputs, tokensEnd } from "./modelPicture";
import { COLOUR, type Picture, unitOf } from "./picture";

const MOST_BANDS = 256;

export function cutPicture(inputs: ModelInputs, { header, data, query }: Batch, scale: Scale): Picture {
  const { loaded, position, width } = inputs;
  const [layer, { start, stop, x, cell }] = [query?.layer ?? 0, columnsOf(inputs)];
  const [count = 0, dims = 0] = header.shape;
  const [y, front] = [(layer + 1) * pitchOf(loaded.info.model.n_layers), CUT_DEPTH / 2];
  const { n_streams, d_model } = loaded.info.model;
  const perBand = Math.ceil(dims / MOST_BANDS);
  const bands = Math.ceil(dims / perBand);
  const find = (column: number, band: number) => {
    const row = start + column - header.start;
    if (row < 0 || row >= count || start + column > frameEnd(loaded.info, position)) return null;
    const values = data.subarray(row * dims, (row + 1) * dims);
    const dim = strongest(band * perBand, Math.min(dims, (band + 1) * perBand), (at) => values[at] ?? NaN);
    return { dim, values, value: values[dim] ?? NaN };
  };

  const picture = tokensEnd(inputs, y, front);
  picture.sheets.push({
    cells: paint(stop - start, bands, scale, (column, band) => find(column, band)?.value ?? null),
    quads: [
      {
        origin: [-width / 2, y, front],
        across: [width, 0, 0],
        up: [0, 0, -CUT_DEPTH],
        columns: [0, stop - start],
        rows: [0, bands],
      },
    ],
    hit(column, band) {
      const found = find(column, band);
      if (!found) return null;
      const { mean, std } = moments(found.values);
      const lines = [
        `token ${start + column}  ${visible(loaded.info.tokens[start + column])}`,
        ...(n_streams > 1 ? [`stream ${Math.floor(found.dim / d_model)}, dimension ${found.dim % d_model}`] : []),
        `value ${number(found.value)}   z ${signed((found.value - mean) / (std || 1), 3)}`,
        ...(perBand > 1 ? [`the largest of the ${perBand} dimensions in this band`] : []),
      ];
      return {
        title: `blocks.${layer}.hook_resid_post[${found.dim}]`,
        lines,
        unit: unitOf("layer", layer),
        position: start + column,
      };
    },
  });
  for (const side of [x(position) - 0.08, x(position) + cell]) {
    picture.shapes.quad(
      [side, y + 0.02, front],
      [side + 0.08, y + 0.02, front],
      [side + 0.08, y + 0.02, -front],
      [side, y + 0.02, -front],
      COLOUR.accent,
    );
  }
  const shares = n_streams > 1 ? range(0, n_streams).map((each) => (each + 0.5) / n_streams) : [0, 0.25, 0.5, 0.75, 1];
  for (const edge of range(1, n_streams).map((each) => front - (each * CUT_DEPTH) / n_streams))
    picture.shapes.quad(
      [-width / 2, y + 0.02, edge + 0.06],
      [width / 2, y + 0.02, edge + 0.06],
      [width / 2, y + 0.02, edge - 0.06],
      [-width / 2, y + 0.02, edge - 0.06],
      COLOUR.background,
    );
  for (const share of shares) {
    const dim = `${share ? "" : "dim "}${Math.min(dims - 1, Math.round(share * dims))}`;
    const text = n_streams > 1 ? `stream ${Math.floor(share * n_streams)}` : dim;
    picture.labels.push({
      text,
      at: [width / 2, y, front - share * CUT_DEPTH],
      align: "left",
      offset: [8, 0],
      priority: 2,
    });
  }
  return picture;
}
