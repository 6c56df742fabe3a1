/** Explore's stage with one picture on it, and a camera that can be turned. It draws only when something has changed. */

import { Canvas, useFrame, useThree } from "@react-three/fiber";
import CameraControls from "camera-controls";
import { type MouseEvent, type ReactNode, type RefObject, useEffect, useMemo, useRef } from "react";
import type * as THREE from "three";

import { INK } from "../../charts/palettes";
import { circuitOverlay } from "../../explore/scene/circuit/overlay";
import { paintLabels } from "../../explore/scene/labels";
import { FIELD_OF_VIEW, MODEL_HEIGHT } from "../../explore/scene/layout";
import { Drawn } from "../../explore/scene/Pictures";
import { hitAt, onStage } from "../../explore/scene/stage";
import { renderStats } from "../../explore/scene/stats";
import { useTooltip } from "../../probe/pictures/useTooltip";
import { click } from "../../shell/widgets/controls";
import { pageZoom } from "../../shell/widgets/pageZoom";
import { type Drift, driftPicture } from "./driftPicture";

/** Pixels kept free for labels. */
const MARGIN = { left: 46, right: 6, top: 30, bottom: 62 };
const [AZIMUTH, POLAR] = [0.1, 1.5];
const DRAG_PIXELS = 4;
const IN_PLACE = () => ({ opacity: 1, y: 0, active: true });

interface Props {
  drift: Drift | null;
  position: number;
}

/** The picture's width at which it fills the viewport, and the camera that shows all of it. */
function framed(width: number, height: number) {
  const [zoom, { left, right, top, bottom }] = [pageZoom(), MARGIN];
  const unit = MODEL_HEIGHT / Math.max(40, height - (top + bottom) * zoom);
  return {
    width: Math.max(40, width - (left + right) * zoom) * unit,
    x: ((right - left) / 2) * zoom * unit,
    y: MODEL_HEIGHT / 2 + ((top - bottom) / 2) * zoom * unit,
    distance: (unit * height) / 2 / Math.tan((FIELD_OF_VIEW * Math.PI) / 360),
  };
}

function Director({ drift, position, overlay }: Props & { overlay: RefObject<HTMLCanvasElement | null> }): ReactNode {
  const { gl, camera, size, invalidate } = useThree();
  const controls = useRef<CameraControls | null>(null);
  const frame = useMemo(() => framed(size.width, size.height), [size.width, size.height]);
  const picture = useMemo(() => drift && driftPicture(drift, position, frame.width), [drift, position, frame]);

  useEffect(() => {
    const own = (controls.current = new CameraControls(camera as THREE.PerspectiveCamera, gl.domElement));
    const limits = { minPolarAngle: 0.4, maxPolarAngle: 2, minAzimuthAngle: -0.9, maxAzimuthAngle: 1.3 };
    Object.assign(own, limits, {
      smoothTime: 0,
      draggingSmoothTime: 0,
      minDistance: 5,
      maxDistance: 300,
      dollyToCursor: true,
    });
    const home = () => {
      void own.moveTo(frame.x, frame.y, 0);
      void own.rotateTo(AZIMUTH, POLAR);
      void own.dollyTo(frame.distance);
      invalidate();
    };
    own.addEventListener("control", () => invalidate());
    gl.domElement.addEventListener("dblclick", home);
    circuitOverlay.clear();
    home();
    return () => (gl.domElement.removeEventListener("dblclick", home), own.dispose());
  }, [gl, camera, frame, invalidate]);
  useEffect(() => invalidate(), [picture, invalidate]);

  useFrame(({ scene }) => {
    const context = overlay.current?.getContext("2d");
    if (!context) return;
    const moving = controls.current?.update(1);
    onStage.forEach((shown) => shown.update());
    gl.render(scene, camera);
    const [width, height] = [size.width, size.height].map((side) => Math.round(side * devicePixelRatio));
    Object.assign(context.canvas, { width, height });
    const labels = paintLabels(context, camera, { ...size, zoom: pageZoom() });
    Object.assign(renderStats, { frames: renderStats.frames + 1, drawCalls: gl.info.render.calls, labels });
    if (moving) invalidate();
  }, 1);

  return picture && <Drawn picture={picture} place={IN_PLACE} />;
}

export function DriftScene({ drift, position }: Props): ReactNode {
  const overlay = useRef<HTMLCanvasElement>(null);
  const camera = useRef<THREE.Camera>(null);
  const pressed = useRef({ x: 0, y: 0 });
  const [tooltip, point] = useTooltip();
  const under = ({ currentTarget, clientX, clientY }: MouseEvent) => {
    const { left, top, width, height } = currentTarget.getBoundingClientRect();
    return (
      camera.current && hitAt(camera.current, ((clientX - left) / width) * 2 - 1, 1 - ((clientY - top) / height) * 2)
    );
  };
  const hover = (event: MouseEvent) => {
    const hit = event.buttons ? null : under(event);
    point(event, hit && [hit.title, ...hit.lines]);
  };
  const focus = (event: MouseEvent) => {
    const still = Math.hypot(event.clientX - pressed.current.x, event.clientY - pressed.current.y) < DRAG_PIXELS;
    const at = still ? under(event)?.position : undefined;
    if (at !== undefined && at !== position) click(`diff token ${at}`);
  };
  return (
    <div
      className="scene"
      role="img"
      aria-label="The drift between the two models, by layer, token and head"
      onPointerDown={({ clientX: x, clientY: y }) => (pressed.current = { x, y })}
      onPointerMove={hover}
      onPointerLeave={(event) => point(event, null)}
      onClick={focus}
    >
      <Canvas
        flat
        linear
        legacy
        frameloop="demand"
        dpr={[1, 2]}
        camera={{ fov: FIELD_OF_VIEW, near: 0.5, far: 600 }}
        gl={{ alpha: false, antialias: true, stencil: false }}
        onCreated={(made) => (made.gl.setClearColor(INK.background), (camera.current = made.camera))}
      >
        <Director drift={drift} position={position} overlay={overlay} />
      </Canvas>
      <canvas ref={overlay} className="scene-labels" />
      {tooltip}
    </div>
  );
}
