/** Which pictures are on stage for the present state, and how each fades and moves. */

import { useThree } from "@react-three/fiber";
import { type ReactNode, useEffect, useLayoutEffect, useMemo, useState } from "react";

import { attentionScale, differenceOf, heatScale, neuronScale, streamScale } from "../../picture/scales";
import type { Batch } from "../../source/source";
import { plannedLength, predictionsAt } from "../../state/select";
import type { Loaded } from "../../state/store";
import { useFields } from "../../ui/useFields";
import { neuronsPicture, sourcesPicture } from "./blockPicture";
import { cutPicture } from "./cutPicture";
import { layerPicture } from "./layerPicture";
import { layerCentre, OPENED, pitchOf } from "./layout";
import { type ModelInputs, predictionsEnd, storeys, tokensEnd } from "./modelPicture";
import { emptyPicture, type Picture } from "./picture";
import { fades, onStage, type Placement, Shown } from "./stage";

const EMPTY = emptyPicture();
const eased = (t: number) => t * t * (3 - 2 * t);

function Drawn({ picture, place }: { picture: Picture; place: () => Placement }): ReactNode {
  const [shown] = useState(() => new Shown());
  const invalidate = useThree((three) => three.invalidate);
  useLayoutEffect(() => {
    shown.show(picture);
    invalidate();
  }, [shown, picture, invalidate]);
  useLayoutEffect(() => void Object.assign(shown, { place }));
  useEffect(() => {
    onStage.add(shown);
    return () => (onStage.delete(shown), shown.release());
  }, [shown]);
  return <primitive object={shown} />;
}

/** The model parts around the opened layer, and all above a cut is lifted away. */
const around = (side: -1 | 0 | 1, layers: number) => (): Placement => {
  const [opened, cut] = [eased(fades.opened), eased(fades.cut)];
  const behind = side === 0 ? 1 - opened : (1 - 0.84 * opened) * (1 - fades.micro);
  const lifted = side > 0 ? cut : 0;
  return {
    opacity: behind * (1 - lifted) * (1 - 0.55 * cut),
    y: side * opened * (OPENED.clearance - pitchOf(layers) / 2) + lifted * 8,
    active: opened < 0.5 && cut < 0.5,
  };
};

export function Pictures({ loaded, width }: { loaded: Loaded; width: number }): ReactNode {
  const { position, view, display, details, selection, highlights, busy } = useFields(
    "position",
    "view",
    "display",
    "details",
    "selection",
    "highlights",
    "busy",
  );
  const { info } = loaded;
  const { layer, level, block, head, cut } = view;
  const [layers, difference, predictions] = [
    info.model.n_layers,
    differenceOf(loaded, details.difference),
    predictionsAt({ loaded, position, details }),
  ];
  const planned = plannedLength(info, busy);

  const model = useMemo((): ModelInputs => {
    const scale = heatScale(loaded, difference, display);
    return { loaded, difference, predictions, scale, position, planned, width, selection, highlights };
  }, [loaded, difference, display, predictions, position, planned, width, selection, highlights]);
  const pieces = useMemo(
    () => [
      tokensEnd(model),
      storeys(model, 0, layer),
      storeys(model, layer, layer + 1),
      storeys(model, layer + 1, layers),
      predictionsEnd(model),
    ],
    [model, layer, layers],
  );

  // A batch of another layer or model would be a wrong picture; one of an earlier state is only briefly late.
  const current = (batch: Batch | undefined) =>
    batch?.query?.layer === layer && batch.header.model === info.model.id ? batch : undefined;
  const [attention, mlp, stream] = [current(details.attention), current(details.mlp), current(details.stream)];
  const micro = current(
    block === "mlp" ? details.neurons : details.sources?.query?.head === head ? details.sources : undefined,
  );
  const opened = useMemo(() => {
    const comparing = Boolean((attention ?? mlp)?.query?.against);
    const heads = attention
      ? { batch: attention, scale: attentionScale(display, comparing, display.zScoredAttention) }
      : null;
    const neurons =
      mlp && (!attention || mlp.header.start === attention.header.start)
        ? { batch: mlp, scale: neuronScale(display, comparing) }
        : null;
    return layerPicture({
      info,
      layer,
      block,
      position,
      display,
      selection,
      highlights,
      attention: heads,
      mlp: neurons,
    });
  }, [info, layer, block, position, display, selection, highlights, attention, mlp]);
  const inside = useMemo(() => {
    if (!micro) return EMPTY;
    const [comparing, common] = [Boolean(micro.query?.against), { info, batch: micro, selection, highlights }];
    return block === "mlp"
      ? neuronsPicture({ ...common, scale: neuronScale(display, comparing) })
      : sourcesPicture({ ...common, scale: attentionScale(display, comparing) });
  }, [micro, info, block, display, selection, highlights]);
  const plane = useMemo(
    () => (stream && cut !== null ? cutPicture(model, stream, streamScale(loaded, cut, difference, display)) : EMPTY),
    [model, stream, loaded, cut, difference, display],
  );

  // The coarser level stays until the finer one has something to show.
  const y = layerCentre(layer, layers);
  const microShare = () => (micro ? fades.micro : 0);
  const waiting = level > 1 && !opened.labels.length && !micro;
  const middle = waiting ? () => ({ opacity: 1, y: 0, active: false }) : around(0, layers);
  const places = [around(-1, layers), around(-1, layers), middle, around(1, layers), around(1, layers)];
  return (
    <>
      {pieces.map((picture, index) => (
        <Drawn key={index} picture={picture} place={places[index] ?? middle} />
      ))}
      <Drawn
        picture={opened}
        place={() => ({
          opacity: fades.opened * (1 - microShare()),
          y,
          active: fades.opened > 0.5 && microShare() < 0.5,
        })}
      />
      <Drawn picture={inside} place={() => ({ opacity: fades.micro, y, active: fades.micro > 0.5 })} />
      <Drawn picture={plane} place={() => ({ opacity: fades.cut, y: 0, active: fades.cut > 0.5 })} />
    </>
  );
}
