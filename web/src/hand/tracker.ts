/** MediaPipe Hands, which the build copies into assets/hands. Nothing of it is fetched before `loadTracker`. */

import type { Hands, Options } from "@mediapipe/hands";

import { messageOf, Refusal } from "../api/source";
import type { Landmark } from "./pose";

/** The landmarks of one hand in the video's present frame, or null. */
export type Tracker = (video: HTMLVideoElement) => Promise<Landmark[] | null>;

const LOAD_WITHIN_MS = 120_000;
/** A module whose one function returns a 128-bit constant. */
const USES_SIMD = Uint8Array.of(
  ...[0, 97, 115, 109, 1, 0, 0, 0, 1, 5, 1, 96, 0, 1, 123, 3, 2, 1, 0, 10, 22, 1, 20, 0, 253, 12],
  ...Array<number>(16).fill(0),
  11,
);

const locateFile = (name: string): string => new URL(`assets/hands/${name}`, document.baseURI).href;

let loading: Promise<Tracker> | undefined;

/** There is one for the page's life: its runtime can't be unloaded. */
export function loadTracker(): Promise<Tracker> {
  return (loading ??= create().catch((error: unknown) => {
    loading = undefined;
    if (error instanceof Refusal) throw error;
    throw new Refusal(`The hand tracker didn't start (${messageOf(error)}). Reload the page and try again.`);
  }));
}

async function create(): Promise<Tracker> {
  if (typeof WebAssembly !== "object" || !WebAssembly.validate(USES_SIMD))
    throw new Refusal("The hand tracker needs WebAssembly with SIMD, which this browser lacks. Try a newer one.");
  const useCpuInference = drawsInSoftware();
  const hands = new (await loadScript())({ locateFile });
  let found: Landmark[] | null = null;
  hands.setOptions({ maxNumHands: 1, modelComplexity: 0, useCpuInference } as Options);
  hands.onResults(({ multiHandLandmarks }) => void (found = multiHandLandmarks[0] ?? null));
  // It never settles if one of its own downloads fails.
  await new Promise((resolve, reject) => {
    hands.initialize().then(resolve, reject);
    setTimeout(() => reject(new Error("its files didn't arrive")), LOAD_WITHIN_MS);
  });
  return async (image) => {
    found = null;
    await hands.send({ image });
    return found;
  };
}

/** WebGL in software runs the model about ten times slower than WebAssembly does. */
function drawsInSoftware(): boolean {
  const gl = document.createElement("canvas").getContext("webgl2");
  if (!gl) throw new Refusal("The hand tracker needs WebGL 2. Turn on graphics acceleration in the browser.");
  const info = gl.getExtension("WEBGL_debug_renderer_info");
  const renderer = String(gl.getParameter(info?.UNMASKED_RENDERER_WEBGL ?? gl.RENDERER));
  gl.getExtension("WEBGL_lose_context")?.loseContext();
  return /swiftshader|llvmpipe|software|basic render/i.test(renderer);
}

function loadScript(): Promise<typeof Hands> {
  const missing = new Refusal(
    "The hand tracker couldn't be loaded. Open the address that `rikugan serve` prints: replays and sites don't have it.",
  );
  return new Promise((resolve, reject) => {
    const script = Object.assign(document.createElement("script"), { src: locateFile("hands.js") });
    script.onload = script.onerror = () => {
      const loaded = (window as { Hands?: typeof Hands }).Hands;
      script.remove();
      if (loaded) resolve(loaded);
      else reject(missing);
    };
    document.head.append(script);
  });
}
