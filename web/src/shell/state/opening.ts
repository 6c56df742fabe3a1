/** Opening a source: a server, to which the page comes back by itself, or a replay. */

import type { Address } from "../../api/address";
import { LiveSource } from "../../api/live";
import type { InvestigationEntry, ModelEntry, RecordingEntry, Status } from "../../api/messages.generated";
import { ReplaySource } from "../../api/replay";
import { MOST_REPLAY_BYTES, readReplay } from "../../api/replayFile";
import { isPassing, messageOf, Refusal } from "../../api/source";
import { followChatLink } from "../../chat/state/link";
import { chatOfReplay } from "../../chat/state/reducers";
import { IDLE_CHAT } from "../../chat/state/types";
import { IDLE_FEATURES } from "../../features/state/types";
import type { Linked } from "./link";
import { IDLE_PROBE } from "../../probe/state/types";
import { IDLE_PRUNE } from "../../prune/state/types";
import { adopt, showRun } from "../../explore/state/recordings";
import { fitTo } from "../../explore/state/reducers";
import { parseWork, storage, workOf } from "./saved";
import { currentRun } from "../../explore/state/select";
import { server, switchSource } from "./sources";
import { FRESH_WORK, getState, setState, until } from "./store";

let link: Linked | null = null;
let arriving: Promise<void> = Promise.resolve();
let seenOpening: string | null = null;

const tabWork = (base: string) => storage("sessionStorage", `work ${base}`);

export function saveTab(): void {
  const state = getState();
  if (state.connection !== "replay" && (state.loaded || state.status)) tabWork(state.sourceName).write(workOf(state));
}

/** Resolves once there is something to show, or it is known that there won't be. */
export async function ready(): Promise<void> {
  await until(
    ({ connection, status, loaded }) =>
      connection !== "connecting" && !(connection === "open" && status?.loading && !loaded),
  );
  await arriving;
}

function reset(sourceName: string, connection: "connecting" | "replay"): void {
  saveTab();
  const { display, flights } = getState();
  const blank = {
    status: null,
    loaded: null,
    busy: null,
    playing: false,
    details: {},
    detailProblems: {},
    omitted: [],
    models: [],
  };
  setState({
    ...FRESH_WORK,
    ...IDLE_CHAT,
    ...IDLE_PROBE,
    ...IDLE_PRUNE,
    ...IDLE_FEATURES,
    ...blank,
    display,
    flights: flights + 1,
    sourceName,
    connection,
    sourceProblem: null,
    notice: null,
  });
}

export function openServer(address: Address, linked: Linked | null = null): void {
  reset(address.base, "connecting");
  setState(parseWork(tabWork(address.base).read()) ?? {});
  if (linked) setState({ workspace: linked.workspace });
  [link, seenOpening] = [linked, null];
  const update = (status: Status, reconnected: boolean) => {
    arriving = arriving.then(() => catchUp(status, reconnected)).catch(report);
    setState({ status, connection: "open", sourceProblem: null });
  };
  const live = new LiveSource(address, {
    opened: (status) => update(status, true),
    status: (status) => update(status, false),
    lost: (refusal) => setState({ connection: refusal ? "refused" : "lost", sourceProblem: refusal }),
  });
  switchSource(live, live);
}

/** After a command that changed the model, so that its effect is on the page when it returns. */
export async function refreshStatus(): Promise<void> {
  const status = await server().status();
  arriving = arriving.then(() => catchUp(status, false)).catch(report);
  setState({ status });
  await arriving;
}

function report(error: unknown): void {
  if (!isPassing(error)) setState({ notice: messageOf(error) });
}

let lostTrack = false;

/** Find the tab's recording again after a reload or a reconnection, or show a new model's first run. */
async function catchUp(status: Status, reconnected: boolean): Promise<void> {
  lostTrack ||= reconnected;
  if (status.loading && !(reconnected && status.model)) return;
  // A fit reports its progress twice a second, which changes neither list.
  if (reconnected || status.fit?.state !== "running") void refreshLists().catch(() => undefined);
  const state = getState();
  const [run, returning] = [currentRun(state), lostTrack];
  // A run that the new model itself made stays on show: that is what the user loaded it for.
  const [ours, theirs] = [state.loaded?.info.model, status.model];
  const same = ours?.fingerprint === theirs?.fingerprint && ours?.dtype === theirs?.dtype;
  const newModel = !returning && status.opening !== seenOpening && !same;
  [lostTrack, seenOpening] = [false, status.opening];
  if (returning && state.busy) return; // the job picks itself up

  const wanted = link?.recording && link.recording !== run?.shown ? link.recording : null;
  const stored =
    wanted && (await server().json<RecordingEntry[]>("GET", "recordings")).find(({ id }) => id === wanted)?.stored;
  if (wanted && !stored)
    setState({ notice: "This server doesn't have the recording that the link names, so it shows another." });
  const latest = async () => void (status.latest && (await adopt(status.latest)));
  if (wanted && stored) await adopt(wanted);
  else if (run && returning) await showRun(run, "keep").catch((error: unknown) => (report(error), latest()));
  else if (!state.loaded || (newModel && status.model)) await latest();
  // The link's workspace was shown at once, and the user may have left it while the model loaded.
  if (link && getState().loaded) applyLink({ ...link, workspace: getState().workspace });
}

/** A link that was pasted into an open tab. It may name another of the server's recordings. */
export function followLink(linked: Linked): void {
  const { connection, loaded } = getState();
  if (connection !== "open" || !linked.recording || linked.recording === loaded?.info.id) return applyLink(linked);
  link = linked;
  setState({ workspace: linked.workspace });
  refreshStatus().catch(report);
}

function applyLink({ workspace, chat, view, display, selection, highlights, position }: Linked): void {
  link = null;
  setState((state) => {
    const info = state.loaded?.info;
    const linked = {
      ...state,
      ...followChatLink(state, chat),
      workspace,
      view,
      display,
      selection,
      highlights,
      flights: state.flights + 1,
    };
    if (!info) return linked;
    const focus = position !== null && position < info.n_positions ? position : state.position;
    return { ...linked, ...fitTo(linked, info.model, info.n_positions), position: focus };
  });
}

export async function refreshLists(): Promise<void> {
  const models = await server().json<ModelEntry[]>("GET", "models");
  const saved = await server().json<InvestigationEntry[]>("GET", "investigations");
  setState({ models, investigations: saved.map((entry) => entry.name) });
}

/** Whatever is open stays open if the replay is refused. */
export async function openReplay(text: string, name: string, linked: Linked | null = null): Promise<void> {
  const replay = await readReplay(text, name);
  reset(name, "replay");
  switchSource(new ReplaySource(replay), null);
  setState({ omitted: replay.omitted, ...(replay.chat && chatOfReplay(replay.chat, replay.info.model.id)) });
  await (arriving = adopt(replay.info.id));
  if (linked) applyLink(linked);
}

export async function openReplayFile(file: Blob, name: string, linked: Linked | null = null): Promise<void> {
  if (file.size > MOST_REPLAY_BYTES)
    throw new Refusal(`${name} is larger than a replay can be (${MOST_REPLAY_BYTES / 1e6} MB).`);
  await openReplay(await file.text(), name, linked);
}

export async function openReplayAt(address: string, linked: Linked | null = null): Promise<void> {
  const url = URL.canParse(address, location.href) ? new URL(address, location.href) : null;
  // Only files: a link must not be able to aim the page at one of a server's routes.
  if (!url || !/\.(html?|json)$/i.test(url.pathname))
    throw new Refusal(`"${address}" is not a replay's address. It must end in .html or .json.`);
  const response = await fetch(url, { credentials: url.origin === location.origin ? "same-origin" : "omit" }).catch(
    () => null,
  );
  if (!response?.ok) {
    const why = response
      ? `answered ${response.status}`
      : "can't be reached, or doesn't allow this page to read it (CORS)";
    throw new Refusal(`${url.href} ${why}. Check the address, or download the file and drop it here.`);
  }
  await openReplayFile(await response.blob(), url.pathname.split("/").at(-1) ?? address, linked);
}
