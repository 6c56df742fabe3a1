/** Opening a source: a server, to which the page comes back by itself, or a replay. */

import type { Address } from "../../api/address";
import { underWay } from "../../api/jobs";
import { LiveSource } from "../../api/live";
import type { Status } from "../../api/messages.generated";
import { type Query, refetch } from "../../api/queries";
import { ReplaySource } from "../../api/replay";
import { MOST_REPLAY_BYTES, readReplay } from "../../api/replayFile";
import { isPassing, messageOf, Refusal } from "../../api/source";
import { parts } from "../workspaces";
import { routeQuery } from "./fetching";
import { fetchAwaitedWork, keepInTab, keepOnServer, resumeWork } from "./keeping";
import { linkedWorkspace, withLink } from "./link";
import { initialState } from "./saved";
import { server, switchSource } from "./sources";
import { getState, setState, type State, until, type Work } from "./store";

let link: URLSearchParams | null = null;
let arriving: Promise<unknown> = Promise.resolve();
let seenOpening: string | null = null;

/** Resolves once there is something to show, or it is known that there won't be. */
export async function ready(): Promise<void> {
  await until(
    ({ connection, status, loaded }) =>
      connection !== "connecting" && !(connection === "open" && status?.loading && !loaded),
  );
  await arriving;
}

function reset(sourceName: string, connection: "connecting" | "replay"): void {
  keepInTab();
  void keepOnServer();
  const kept = parts.map((part) => part.onSource?.(getState()));
  setState(Object.assign(initialState(), ...kept, { sourceName, connection }) as Partial<State>);
}

export function openServer(address: Address, linked: URLSearchParams | null = null): void {
  reset(address.base, "connecting");
  resumeWork(address.base);
  if (linked) setState({ workspace: linkedWorkspace(linked) });
  [link, seenOpening] = [linked, null];
  const update = (status: Status, reconnected: boolean) => {
    if (reconnected) arriving = arriving.then(fetchAwaitedWork).catch(report);
    arriving = arriving.then(() => catchUp(status, reconnected)).catch(report);
    // What was refused while the server was away has stopped being news.
    setState({ status, connection: "open", sourceProblem: null, ...(reconnected && { notice: null }) });
  };
  const live = new LiveSource(address, {
    opened: (status) => update(status, true),
    // One that is pushed before the socket's first answer would pass a restarted server's model for a newly loaded one.
    status: (status) => void (getState().connection === "open" && update(status, false)),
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

export function report(error: unknown): void {
  if (!isPassing(error)) setState({ notice: messageOf(error) });
}

let lostTrack = false;

/** Let each part find its work again after a reload or a reconnection, or take up a new model. */
async function catchUp(status: Status, reconnected: boolean): Promise<void> {
  lostTrack ||= reconnected;
  if (status.loading && !(reconnected && status.model)) return;
  // A fit reports its progress twice a second, which changes neither list.
  if (reconnected || !underWay(status.fit)) void refreshLists().catch(() => undefined);
  const change = { status, returning: lostTrack, newOpening: status.opening !== seenOpening, link };
  [lostTrack, seenOpening] = [false, status.opening];
  if (change.returning && getState().busy) return; // the job picks itself up
  for (const part of parts) await part.onStatus?.(change);
  // The link's workspace was shown at once, and the user may have left it while the model loaded.
  if (link && getState().loaded) applyLink(link, getState().workspace);
}

/** A link that was pasted into an open tab. It may name another of the server's recordings. */
export function followLink(linked: URLSearchParams): void {
  const [{ connection, loaded }, recording] = [getState(), linked.get("recording")];
  if (connection !== "open" || !recording || recording === loaded?.info.id) return applyLink(linked);
  link = linked;
  setState({ workspace: linkedWorkspace(linked) });
  refreshStatus().catch(report);
}

function applyLink(linked: URLSearchParams, workspace = linkedWorkspace(linked)): void {
  link = null;
  setState((state) => ({ ...withLink(state, linked), workspace }));
}

/** Show saved work in place of the tab's. */
export async function openWork(work: Work): Promise<void> {
  setState({ ...work, loaded: null, playing: false });
  await Promise.all(parts.map(async (part) => part.onWork?.()));
}

const LISTS = [
  routeQuery("GET /models", {}, null, ({ value }) => value && setState({ models: value })),
  routeQuery(
    "GET /investigations",
    {},
    null,
    ({ value }) => value && setState({ investigations: value.map(({ name }) => name) }),
  ),
];

export const refreshLists = (): Promise<unknown> => Promise.all(LISTS.map((list: Query) => refetch(list)));

/** Whatever is open stays open if the replay is refused. */
export async function openReplay(text: string, name: string, linked: URLSearchParams | null = null): Promise<void> {
  const replay = await readReplay(text, name);
  reset(name, "replay");
  resumeWork(null);
  switchSource(new ReplaySource(replay), null);
  setState({ omitted: replay.omitted });
  await (arriving = Promise.all(parts.map(async (part) => part.onReplay?.(replay))));
  if (linked) applyLink(linked);
}

export async function openReplayFile(file: Blob, name: string, linked: URLSearchParams | null = null): Promise<void> {
  if (file.size > MOST_REPLAY_BYTES)
    throw new Refusal(`${name} is larger than a replay can be (${MOST_REPLAY_BYTES / 1e6} MB).`);
  await openReplay(await file.text(), name, linked);
}

export async function openReplayAt(address: string, linked: URLSearchParams | null = null): Promise<void> {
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
