/** Hands the overlay the picture of the why on show. */

import { useThree } from "@react-three/fiber";
import { useLayoutEffect } from "react";

import type { Loaded } from "../../../shell/state/store";
import { useFields } from "../../../shell/widgets/useFields";
import { removedParts } from "../../../why/state/select";
import { circuitScale } from "../../scales";
import { circuitOnShow, COLOURING_FIELDS } from "../../state/colouring";
import type { Viewport } from "../layout";
import { circuitPicture } from "./circuitPicture";
import { measureText } from "./paint/fonts";
import { circuitOverlay } from "./overlay";

export function Circuit({ loaded, viewport }: { loaded: Loaded; viewport: Viewport }): null {
  const invalidate = useThree((three) => three.invalidate);
  const state = useFields(...COLOURING_FIELDS);
  const [why, removed, { display }, { model, image }] = [circuitOnShow(state), removedParts(state), state, loaded.info];
  const [width, height] = [viewport.width / viewport.zoom, viewport.height / viewport.zoom];
  useLayoutEffect(() => {
    if (!why) return;
    const { report, groups, edited } = why;
    const scale = circuitScale(report, display);
    const picture = circuitPicture({
      report,
      groups,
      removed,
      edited,
      model,
      image,
      scale,
      width,
      height,
      measure: measureText,
    });
    circuitOverlay.show(picture, matchMedia("(prefers-reduced-motion: reduce)").matches, invalidate);
  }, [why, removed, display, model, image, width, height, invalidate]);
  return null;
}
