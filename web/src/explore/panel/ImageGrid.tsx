/** The image, with its tokens as a grid over it. With a head selected, the cells show that head's attention. */

import { type ReactNode, useState } from "react";

import { css } from "../../charts/palettes";
import { colourOf } from "../../charts/scale";
import { attentionScale } from "../scales";
import { imageNumber, number, unitName, visible } from "../../charts/text";
import type { ImageInfo } from "../../api/messages.generated";
import { patternOf } from "../state/select";
import type { Loaded } from "../../shell/state/store";
import { ColourBar } from "../../shell/widgets/ColourBar";
import { click } from "../../shell/widgets/controls";
import { useFields } from "../../shell/widgets/useFields";

export function ImageGrid({ loaded: { info }, image }: { loaded: Loaded; image: ImageInfo }): ReactNode {
  const { position, selection, details, display } = useFields("position", "selection", "details", "display");
  const [showWhole, setShowWhole] = useState(false);
  const cells = image.positions.map((at, index) => ({
    at,
    tile: image.tiles[index] ?? 0,
    box: image.boxes[index] ?? [],
  }));

  // A tiled image comes twice, in pieces and whole, and the two grids would cover each other.
  const area = (box: number[]) => ((box[2] ?? 0) - (box[0] ?? 0)) * ((box[3] ?? 0) - (box[1] ?? 0));
  const [wholes, pieces] = [new Set<number>(), new Set<number>()];
  for (const each of new Set(cells.map(({ at }) => imageNumber(info.tokens[at])))) {
    const own = cells.filter(({ at }) => imageNumber(info.tokens[at]) === each);
    const coarsest = own.reduce((best, cell) => (area(cell.box) > area(best.box) ? cell : best)).tile;
    for (const { tile } of own.filter((cell) => cell.tile !== coarsest)) {
      wholes.add(coarsest);
      pieces.add(tile);
    }
  }
  const tiled = pieces.size > 0;
  const focused = cells.find(({ at, tile }) => at === position && (wholes.has(tile) || pieces.has(tile)));
  const whole = focused ? wholes.has(focused.tile) : showWhole;
  const shown = cells.filter(({ tile }) => !(whole ? pieces : wholes).has(tile));

  const pattern = patternOf({ selection, details });
  const keys = pattern?.header.shape[2] ?? 0;
  const weight = (at: number) => pattern?.data[(position - pattern.header.start) * keys + at] ?? NaN;
  const most = Math.max(0, ...shown.map(({ at }) => weight(at)).filter(Number.isFinite));
  const scale = { ...attentionScale(display, false), threshold: 0, high: most };
  return (
    <section aria-label="Image tokens">
      <header>
        <h2>
          {most && selection
            ? `${unitName({ ...selection, kind: "head" })} from ${visible(info.tokens[position])}`
            : `${cells.length} image tokens`}
        </h2>
        {tiled && !focused && (
          <button type="button" className="small" onClick={() => setShowWhole(!whole)}>
            {whole ? "Show tiles" : "Show whole"}
          </button>
        )}
      </header>
      <svg className="image-grid" viewBox={`0 0 ${image.width} ${image.height}`}>
        <image
          href={`data:image/jpeg;base64,${image.preview}`}
          width={image.width}
          height={image.height}
          preserveAspectRatio="none"
        />
        {shown.map(({ at, box: [left = 0, top = 0, right = 0, bottom = 0] }) => {
          const valued = most > 0 && Number.isFinite(weight(at));
          return (
            <g key={at} onClick={() => click(`token ${at}`)} data-position={at}>
              <title>{`token ${at} ${info.tokens[at]}${valued ? `: weight ${number(weight(at))}` : ""}`}</title>
              <rect
                className={at === position ? "focus" : ""}
                x={left}
                y={top}
                width={right - left}
                height={bottom - top}
              />
              {valued && (
                <circle
                  cx={(left + right) / 2}
                  cy={(top + bottom) / 2}
                  r={Math.min(right - left, bottom - top) * (0.1 + 0.35 * Math.sqrt(Math.max(0, weight(at)) / most))}
                  fill={css(colourOf(scale, weight(at)))}
                />
              )}
            </g>
          );
        })}
      </svg>
      {most > 0 && <ColourBar scale={scale} />}
    </section>
  );
}
