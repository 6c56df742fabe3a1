/** A unit's activation on each patch of the image on show. */

import type { ReactNode } from "react";

import type { ImageInfo } from "../api/messages.generated";
import { css } from "../charts/palettes";
import { colourOf, type Scale } from "../charts/scale";
import { number } from "../charts/text";
import { click } from "../shell/widgets/controls";

interface Props {
  image: ImageInfo;
  series: (number | null)[] | null;
  position: number;
  scale: Scale;
}

export function OnImage({ image, series, position, scale }: Props): ReactNode {
  const { width, height, preview, positions, boxes } = image;
  const picture = (
    <image href={`data:image/jpeg;base64,${preview}`} width={width} height={height} preserveAspectRatio="none" />
  );
  return (
    <div className="row on-image">
      <svg role="img" aria-label="The image" viewBox={`0 0 ${width} ${height}`}>
        {picture}
      </svg>
      <svg role="img" aria-label="Its patches' activations" viewBox={`0 0 ${width} ${height}`}>
        {picture}
        {positions.map((at, index) => {
          const [[left = 0, top = 0, right = 0, bottom = 0] = [], value = null] = [boxes[index], series?.[at]];
          const box = { x: left, y: top, width: right - left, height: bottom - top };
          const fill = value === null ? "none" : css(colourOf(scale, value));
          return (
            <rect
              key={at}
              {...box}
              fill={fill}
              className={at === position ? "focus" : ""}
              onClick={() => click(`token ${at}`)}
            >
              <title>{`token ${at}: ${value === null ? "no value" : number(value)}`}</title>
            </rect>
          );
        })}
      </svg>
    </div>
  );
}
