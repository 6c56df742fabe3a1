/** The 3D stack. It draws only while something moves. */

import { Canvas, useFrame, useThree } from "@react-three/fiber";
import { type ReactNode, useEffect, useMemo, useRef } from "react";
import * as THREE from "three";

import { renderStats } from "../explore/scene/stats";
import type { Layout } from "./picture/layout";
import { type Look, Tower } from "./picture/tower";

interface Props {
  layout: Layout;
  looks: Look[];
  /** Whether a pointer has the held layer, which then doesn't lag behind it. */
  carried: boolean;
}

const FIRST_FRAME_MS = 16;

function Slabs({ layout, looks, carried }: Props): ReactNode {
  const invalidate = useThree((state) => state.invalidate);
  const tower = useMemo(() => new Tower(looks.length), [looks.length]);
  const lastFrame = useRef<number | null>(null);
  useEffect(() => () => tower.dispose(), [tower]);
  useEffect(() => invalidate(), [layout, looks, carried, invalidate]);

  useFrame(({ gl, scene }) => {
    const now = performance.now();
    const calm = matchMedia("(prefers-reduced-motion: reduce)").matches;
    const ms = calm ? Infinity : now - (lastFrame.current ?? now - FIRST_FRAME_MS);
    const moving = tower.advance(looks, layout, ms, carried);
    gl.render(scene, new THREE.OrthographicCamera(0, layout.width, 0, -layout.height, -4000, 4000));
    Object.assign(renderStats, { frames: renderStats.frames + 1, drawCalls: gl.info.render.calls });
    lastFrame.current = moving ? now : null;
    if (moving) invalidate();
  }, 1);

  return <primitive object={tower.group} />;
}

export const StackScene = (props: Props): ReactNode => (
  <div className="stack-scene" aria-hidden>
    <Canvas
      flat
      linear
      legacy
      frameloop="demand"
      dpr={[1, 2]}
      gl={{ antialias: true, stencil: false }}
      style={{ pointerEvents: "none" }}
    >
      <Slabs {...props} />
    </Canvas>
  </div>
);
