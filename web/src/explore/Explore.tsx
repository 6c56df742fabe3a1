/** The Explore workspace: the scene, with its toolbar, minimap and legend. */

import { type ReactNode, useEffect, useState } from "react";
import { useStore } from "zustand";

import { COLOURING_FIELDS } from "./state/colouring";
import { scene } from "./state/scene";
import { Features } from "../features/Features";
import { Placeholder } from "../shell/Placeholder";
import { Tour } from "./Tour";
import { useFields, useSelect } from "../shell/widgets/useFields";
import { Guard, hasWebGl } from "../shell/widgets/webGl";
import { WhySwitch } from "../why/Asking";
import { GraphView } from "../why/graph/GraphView";
import { askedInView } from "../why/state/select";
import { Legend } from "./Legend";
import { captionOf } from "./legends";
import { Minimap } from "./Minimap";
import { RunTimeline } from "./RunTimeline";
import { TokenOffer } from "./scene/circuit/TokenOffer";
import { hover } from "./scene/pointer";
import { Scene } from "./scene/Scene";
import { Toolbar } from "./Toolbar";

function NoScene({ why }: { why: string }): ReactNode {
  useEffect(() => void Object.assign(scene, { absent: true }), []);
  return (
    <div className="placeholder">
      <h2>The 3D view is unavailable</h2>
      <p>{why} The timeline, the inspector, the minimap and every command still work.</p>
    </div>
  );
}

function Tooltip(): ReactNode {
  const { hit, x, y } = useStore(hover);
  if (!hit) return null;
  const place = (box: HTMLElement | null) => {
    if (!box) return;
    const { clientWidth, clientHeight } = document.documentElement;
    box.style.left = `${Math.max(0, Math.min(x + 16, clientWidth - box.offsetWidth - 4))}px`;
    box.style.top = `${y + 16 + box.offsetHeight > clientHeight ? y - 16 - box.offsetHeight : y + 16}px`;
  };
  return (
    <div className="tooltip" role="tooltip" ref={place}>
      <b>{hit.title}</b>
      {hit.lines.map((line) => (
        <div key={line}>{line}</div>
      ))}
    </div>
  );
}

export function Explore(): ReactNode {
  const state = useFields("loaded", "detailProblems", ...COLOURING_FIELDS);
  const { loaded, view, detailProblems } = state;
  const [webGl] = useState(hasWebGl);
  const covered = useSelect(({ features }) => features.open);
  // Without WebGL, the graph stands in for the scene.
  const graph = useSelect((now) => !covered && askedInView(now) !== undefined && (now.why.view === "graph" || !webGl));
  if (!loaded) return <Placeholder />;
  const slots = {
    1: ["stream", "scores"],
    2: ["attention", "mlp", "headScores"],
    3: [view.block === "mlp" ? "neurons" : "sources"],
  } as const;
  const problem =
    !covered &&
    !graph &&
    [...slots[view.level], "difference" as const].map((slot) => detailProblems[slot]).find(Boolean);
  return (
    <>
      <div className="stage">
        {webGl ? (
          <Guard instead={(error) => <NoScene why={`It failed (${error.message}); reloading may mend it.`} />}>
            <Scene loaded={loaded} description={captionOf(state)} />
          </Guard>
        ) : (
          <NoScene why="This browser has WebGL 2 turned off; enable hardware acceleration in its settings." />
        )}
        {graph && <GraphView note={webGl ? undefined : "WebGL 2 is off, so this graph stands in for the 3D view"} />}
        {covered ? (
          <Features />
        ) : (
          <div className="toolbar">
            {!graph && <Toolbar loaded={loaded} />}
            <WhySwitch webGl={webGl} />
          </div>
        )}
        {!covered && !graph && <Minimap loaded={loaded} />}
        {problem && (
          <p className="stage-problem" role="alert">
            {problem}
          </p>
        )}
        <Tooltip />
        <TokenOffer loaded={loaded} />
      </div>
      <Tour />
      {!covered && !graph && <Legend />}
      <RunTimeline />
    </>
  );
}
