/** The 3D view. It draws only when something has changed. */

import { Canvas, useFrame, useThree } from "@react-three/fiber";
import { type ReactNode, type RefObject, useEffect, useRef } from "react";
import type * as THREE from "three";

import { scene as lent } from "../state/scene";
import { INK } from "../../charts/palettes";
import { getState, type Loaded, store } from "../../shell/state/store";
import { pageZoom } from "../../shell/widgets/pageZoom";
import { captureStage } from "../screenshot";
import { paintLabels } from "./labels";
import { FIELD_OF_VIEW, isNarrow, modelWidth } from "./layout";
import { Pictures } from "./Pictures";
import { watchPointer } from "./pointer";
import { Rig, sight } from "./rig";
import { onStage } from "./stage";
import { renderStats } from "./stats";

const LONGEST_WAIT_MS = 3000;

function Director({ loaded, overlay }: { loaded: Loaded; overlay: RefObject<HTMLCanvasElement | null> }): ReactNode {
  const { gl, camera, size, invalidate, advance, get } = useThree();
  const rig = useRef<Rig | null>(null);
  const waiting = useRef<(() => void)[]>([]);
  const viewport = { ...size, zoom: pageZoom() };
  const width = modelWidth(viewport);

  useEffect(() => {
    const own = (rig.current = new Rig(camera as THREE.PerspectiveCamera, gl.domElement, invalidate));
    const stops = [
      watchPointer(gl.domElement, camera, own),
      store.subscribe((state, before) => state.flights !== before.flights && own.fly(true)),
    ];
    // It asks for no frame of its own. The delay lets React commit the change, and a hidden tab draws no frames.
    lent.settled = () =>
      new Promise((resolve) => {
        setTimeout(resolve, document.hidden ? 0 : LONGEST_WAIT_MS);
        setTimeout(() =>
          get().internal.frames > 0 || !renderStats.frames ? waiting.current.push(resolve) : resolve(),
        );
      });
    lent.screenshot = () => {
      advance(performance.now());
      return captureStage([gl.domElement, overlay.current], getState());
    };
    return () => {
      Object.assign(lent, { settled: () => Promise.resolve(), screenshot: null });
      stops.forEach((stop) => stop());
      own.controls.dispose();
    };
  }, [gl, camera, invalidate, advance, get, overlay]);

  useEffect(() => {
    if (overlay.current)
      Object.assign(overlay.current, { width: size.width * devicePixelRatio, height: size.height * devicePixelRatio });
    sight.setState({ modelWidth: width });
    rig.current?.resize({ width: size.width, height: size.height, zoom: pageZoom() });
    invalidate();
  }, [size, width, overlay, invalidate]);

  useFrame(({ scene }) => {
    const context = overlay.current?.getContext("2d");
    if (!rig.current || !context) return;
    const moving = rig.current.advance();
    onStage.forEach((shown) => shown.update());
    gl.render(scene, camera);
    const labels = paintLabels(context, camera, rig.current.viewport);
    Object.assign(renderStats, {
      frames: renderStats.frames + 1,
      drawCalls: gl.info.render.calls,
      ...gl.info.memory,
      labels,
    });
    if (moving) invalidate();
    else waiting.current.splice(0).forEach((resolve) => resolve());
  }, 1);

  return <Pictures loaded={loaded} width={width} narrow={isNarrow(viewport)} />;
}

export function Scene({ loaded, description }: { loaded: Loaded; description: string }): ReactNode {
  const overlay = useRef<HTMLCanvasElement>(null);
  return (
    <div className="scene" role="img" aria-label={description}>
      <Canvas
        flat
        linear
        legacy
        frameloop="demand"
        dpr={[1, 2]}
        camera={{ fov: FIELD_OF_VIEW, near: 0.5, far: 600 }}
        gl={{ alpha: false, antialias: true, stencil: false }}
        onCreated={({ gl }) => gl.setClearColor(INK.background)}
      >
        <Director loaded={loaded} overlay={overlay} />
      </Canvas>
      <canvas ref={overlay} className="scene-labels" />
    </div>
  );
}
