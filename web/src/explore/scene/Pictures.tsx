/** Which pictures are on stage for the present state, and how each fades and moves. */

import { useThree } from "@react-three/fiber";
import { type ReactNode, useEffect, useLayoutEffect, useMemo, useState } from "react";

import {
  attentionScale,
  blockScoreScale,
  cutOf,
  differenceOf,
  headOutputScale,
  heatScale,
  neuronScale,
  partScoreScale,
} from "../scales";
import type { Batch } from "../../api/source";
import { removedParts, shownWhy } from "../../why/state/select";
import { COLOURING_FIELDS, colouredBy } from "../state/colouring";
import { headInFocus, isBare, plannedLength, predictionsAt } from "../state/select";
import type { Loaded } from "../../shell/state/store";
import type { Details, View } from "../state/types";
import { useFields } from "../../shell/widgets/useFields";
import { neuronsPicture, sourcesPicture } from "./blockPicture";
import { cutPicture } from "./cutPicture";
import { layerPicture } from "./layerPicture";
import { layerCentre, OPENED, pitchOf } from "./layout";
import { type ModelInputs, openedStorey, predictionsEnd, storeys, tokensEnd } from "./modelPicture";
import { emptyPicture, type Picture } from "./picture";
import { fades, onStage, type Placement, Shown } from "./stage";

const EMPTY = emptyPicture();
const eased = (t: number) => t * t * (3 - 2 * t);

export function Drawn({ picture, place }: { picture: Picture; place: () => Placement }): ReactNode {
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

/** How much of the model a circuit leaves in view. */
const uncovered = () => 1 - fades.circuit * (1 - fades.opened);

/** The model parts around the opened layer, and all above a cut is lifted away. */
const around = (side: -1 | 0 | 1, layers: number) => (): Placement => {
  const [opened, cut] = [eased(fades.opened), eased(fades.cut)];
  const behind = side === 0 ? 1 - opened : (1 - 0.84 * opened) * (1 - fades.micro);
  const lifted = side > 0 ? cut : 0;
  return {
    opacity: behind * (1 - lifted) * (1 - 0.55 * cut) * uncovered(),
    y: side * opened * (OPENED.clearance - pitchOf(layers) / 2) + lifted * 8,
    active: opened < 0.5 && cut < 0.5 && fades.circuit < 0.5,
  };
};

/** A batch of another layer would be a wrong picture. One of another token names that token. */
const ofLayer = (batch: Batch | undefined, layer: number) => (batch?.query?.layer === layer ? batch : undefined);

function microBatch(details: Details, { block, head, layer }: View): Batch | undefined {
  return ofLayer(
    block === "mlp" ? details.neurons : details.sources?.query?.head === head ? details.sources : undefined,
    layer,
  );
}

interface Staging {
  loaded: Loaded;
  width: number;
  narrow: boolean;
}

function WholeModel({ loaded, width, narrow }: Staging): ReactNode {
  const state = useFields("position", "details", "selection", "highlights", "busy", ...COLOURING_FIELDS);
  const { position, view, display, details, selection, highlights, busy } = state;
  const [report, scores] = [colouredBy(state)?.report, details.scores];
  const { layer, level, cut } = view;
  const [layers, planned] = [loaded.info.model.n_layers, plannedLength(loaded.info, busy)];
  const [difference, stream] = [differenceOf(loaded, details.difference), details.stream];
  const predictions = predictionsAt({ loaded, position, details });

  const model = useMemo((): ModelInputs => {
    const scale = report && scores ? blockScoreScale(report, scores, display) : heatScale(loaded, difference, display);
    return { loaded, difference, scores, scale, position, planned, width, selection, highlights };
  }, [loaded, difference, report, scores, display, position, planned, width, selection, highlights]);
  const [tokens, below, at, above] = useMemo(
    () =>
      [
        tokensEnd(model),
        storeys(model, 0, layer),
        storeys(model, layer, layer + 1),
        storeys(model, layer + 1, layers),
      ] as const,
    [model, layer, layers],
  );
  const bare = level === 2 && isBare(loaded.info.model.layers[layer]);
  const alone = useMemo(() => (bare ? openedStorey(model, layer) : null), [bare, model, layer]);
  const output = useMemo(() => predictionsEnd(model, predictions), [model, predictions]);
  const plane = useMemo(() => {
    const found = cutOf(loaded, { stream, difference }, cut, display);
    return found ? cutPicture(model, found.batch, found.scale) : EMPTY;
  }, [model, stream, loaded, cut, difference, display]);

  // The layer stays until there is something to show in its place.
  const detail =
    ofLayer(details.mlp, layer) ??
    ofLayer(details.attention, layer) ??
    ofLayer(details.headScores, layer) ??
    microBatch(details, view);
  return (
    <>
      <Drawn picture={tokens} place={around(-1, layers)} />
      <Drawn picture={below} place={around(-1, layers)} />
      <Drawn
        picture={alone ?? at}
        place={
          level > 1 && (bare || !detail) ? () => ({ opacity: uncovered(), y: 0, active: bare }) : around(0, layers)
        }
      />
      <Drawn picture={above} place={around(1, layers)} />
      <Drawn picture={narrow ? EMPTY : output} place={around(1, layers)} />
      <Drawn picture={plane} place={() => ({ opacity: fades.cut, y: 0, active: fades.cut > 0.5 })} />
    </>
  );
}

function OpenedLayer({ loaded }: { loaded: Loaded }): ReactNode {
  const state = useFields("position", "details", "selection", "highlights", ...COLOURING_FIELDS);
  const { position: focus, view, display, details, selection, highlights } = state;
  const [{ info }, { layer, level, block }] = [loaded, view];
  const [attention, mlp, micro] = [
    ofLayer(details.attention, layer),
    ofLayer(details.mlp, layer),
    microBatch(details, view),
  ];
  const [report, removed, selected] = [shownWhy(state)?.report, removedParts(state), state.why.node];
  const nodes = useMemo(
    () =>
      report
        ? {
            report,
            removed,
            selected,
            scales: {
              heads: partScoreScale(report, "heads", display),
              neurons: partScoreScale(report, "neurons", display),
            },
          }
        : null,
    [report, removed, selected, display],
  );
  const byHead = ofLayer(details.headScores, layer);
  const head = headInFocus({ selection, view });
  const routed = Boolean(info.model.layers[layer]?.n_experts);
  // At other levels this picture only fades, so scrubbing needn't build it again.
  const position = level === 2 ? focus : ((attention ?? mlp)?.header.seq_position ?? 0);

  const opened = useMemo(() => {
    const comparing = Boolean((attention ?? mlp)?.query?.against);
    const heads = attention
      ? { batch: attention, scale: attentionScale(display, comparing, display.zScoredAttention) }
      : null;
    const inStep = !attention || mlp?.header.start === attention.header.start;
    const scale =
      report && mlp?.query?.why ? partScoreScale(report, "neurons", display) : neuronScale(display, comparing, routed);
    const neurons = mlp && inStep ? { batch: mlp, scale } : null;
    const start = info.model.layers[layer]?.no_attention ? (mlp ?? byHead)?.header.start : attention?.header.start;
    const scored = byHead?.query?.why ? report && partScoreScale(report, "heads", display) : null;
    const byHeadScale =
      scored ?? (byHead && !attention && !byHead.query?.why ? headOutputScale(byHead, display) : null);
    return layerPicture({
      info,
      layer,
      head,
      block,
      position,
      display,
      selection,
      highlights,
      attention: heads,
      mlp: neurons,
      headScores: byHead && byHeadScale && byHead.header.start === start ? { batch: byHead, scale: byHeadScale } : null,
      nodes,
    });
  }, [
    info,
    layer,
    head,
    block,
    position,
    display,
    selection,
    highlights,
    attention,
    mlp,
    routed,
    report,
    byHead,
    nodes,
  ]);
  const inside = useMemo(() => {
    if (!micro) return EMPTY;
    const [comparing, common] = [Boolean(micro.query?.against), { info, batch: micro, selection, highlights, nodes }];
    const scores =
      report && micro.query?.why ? partScoreScale(report, block === "mlp" ? "neurons" : "heads", display) : null;
    return block === "mlp"
      ? neuronsPicture({ ...common, scale: scores ?? neuronScale(display, comparing, routed) })
      : sourcesPicture({ ...common, scale: scores ?? attentionScale(display, comparing) });
  }, [micro, info, block, display, selection, highlights, routed, report, nodes]);

  const y = layerCentre(layer, info.model.n_layers);
  const microShare = () => (micro ? fades.micro : 0);
  return (
    <>
      <Drawn
        picture={opened}
        place={() => ({
          opacity: fades.opened * (1 - microShare()),
          y,
          active: fades.opened > 0.5 && microShare() < 0.5,
        })}
      />
      <Drawn picture={inside} place={() => ({ opacity: fades.micro, y, active: fades.micro > 0.5 })} />
    </>
  );
}

export const Pictures = (staging: Staging): ReactNode => (
  <>
    <WholeModel {...staging} />
    <OpenedLayer loaded={staging.loaded} />
  </>
);
