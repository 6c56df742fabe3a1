import { oneLine, plural } from "../charts/text";
import { requireLoaded } from "../shell/commands/arguments";
import { shownIn } from "../shell/commands/registry";
import { getState, setState } from "../shell/state/store";
import { SCRIPT_EXPORT, type Workspace } from "../shell/workspaces";
import { displayCommands } from "./commands/display";
import { editCommands, stopReplacing } from "./commands/edits";
import { exploreExporters } from "./commands/exports";
import { navigationCommands } from "./commands/navigation";
import { runCommands } from "./commands/running";
import { tourCommand, tourSeen } from "./commands/tour";
import { Explore } from "./Explore";
import { exploreKeys } from "./keys";
import { Panel } from "./panel/Panel";
import { PromptBox } from "./PromptBox";
import { detailQueries, detailsSettled, dropStaleDetails } from "./state/details";
import { followViewLink, viewFields } from "./state/link";
import { adopt, followStatus, showRun } from "./state/recordings";
import { stepsInUse } from "./state/runs";
import { scene, sceneStarted } from "./state/scene";
import { currentRun, typedPrompt } from "./state/select";
import { runTrack } from "./state/track";
import { saved, transient } from "./state/types";
import { server } from "../shell/state/sources";

export const explore: Workspace = {
  name: "explore",
  title: "Explore",
  question: "Where is the model working on this prompt?",
  Bar: PromptBox,
  liveOnly: true,
  Stage: Explore,
  Panel,
  keys: exploreKeys,
  commands: [
    ...shownIn("explore", [...runCommands, ...navigationCommands, ...editCommands]),
    ...displayCommands,
    tourCommand,
  ],
  exporters: exploreExporters,
  exports: [
    { title: "Replay that opens anywhere (HTML)", line: "export recording html" },
    { title: "Recording (.rikugan)", line: "export recording" },
    { title: "Activations (safetensors)", line: "export activations" },
    { title: "Activations (npz)", line: "export activations npz" },
    SCRIPT_EXPORT,
    { title: "Screenshot (PNG)", line: "export screenshot", offline: true },
  ],
  saved,
  transient,
  timeline: {
    fields: ["loaded", "position", "busy"],
    track: runTrack,
    refuse: requireLoaded,
    frameReady: detailsSettled,
  },
  link: { write: viewFields, follow: followViewLink },
  start() {
    setState({ tourStep: tourSeen.read() ? null : 0 });
    dropStaleDetails();
  },
  queries: detailQueries,
  ready: sceneStarted,
  settled: (actor) => sceneStarted().then(() => scene.settled(actor === "script")),
  stop() {
    if (stopReplacing()) return true;
    // A generation that this tab only follows, as after a reload.
    const { busy, loaded, connection } = getState();
    const info = busy || connection === "replay" ? undefined : loaded?.info;
    const growing = info?.stop_reason === null && info.tokens.length > info.n_positions;
    if (growing) void server().jobs.cancel(info.id);
    return growing;
  },
  onSource: ({ display, tourStep, flights }) => ({ display, tourStep, flights: flights + 1 }),
  onStatus: followStatus,
  onReplay: ({ info }) => adopt(info.id),
  async onWork() {
    const run = currentRun(getState());
    if (run) await showRun(run, "keep", ({ flights }) => ({ flights: flights + 1 }));
  },
  refers: ({ runs }) => ({ recordings: runs.flatMap((run) => [run.origin, run.shown, run.baseline ?? run.origin]) }),
  topic(state) {
    const run = currentRun(state);
    return run && (state.runs.length > 1 || run.edits.length) ? (typedPrompt(state).text ?? oneLine(run.tokens)) : null;
  },
  summary: ({ runs }) => plural(runs.length, "run"),
  script: (state) => ({ readings: state.readings, steps: stepsInUse(state) }),
  foreign({ loaded, status }) {
    const model = loaded?.info.model;
    return model && model.fingerprint !== status?.model?.fingerprint
      ? { noun: "run", model: model.id, handle: model.fingerprint }
      : null;
  },
};
