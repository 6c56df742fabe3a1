/** Deciding what the page opens on, and keeping the address and the tab's storage in step with it. */

import { lastAddress } from "./commands/models";
import { type Address, parseAddress } from "../api/address";
import { REPLAY_ELEMENT } from "../api/replayFile";
import { messageOf } from "../api/source";
import { knownToken } from "../api/tokens";
import { keepInTab, keepWorkAsItChanges } from "./state/keeping";
import { fromLink, toLink } from "./state/link";
import { followLink, openReplay, openReplayAt, openServer } from "./state/opening";
import { getState, setState, type State, store } from "./state/store";

const SAVE_AFTER_MS = 250;

function replaceAddress(change: (url: URL) => void): void {
  try {
    const url = new URL(location.href);
    change(url);
    history.replaceState(null, "", url);
  } catch {
    // a notebook's frame has no address of its own
  }
}

const withLatestToken = ({ base, token }: Address): Address => ({ base, token: knownToken(base) ?? token });

export function openFirstSource(): void {
  const query = new URLSearchParams(location.search);
  const [embedded, listed] = [REPLAY_ELEMENT, "rikugan-site"].map((id) => document.getElementById(id)?.textContent);
  const replays = JSON.parse(listed ?? "[]") as State["replays"];
  const [linked, remembered] = [fromLink(location.hash), lastAddress.read() as Address | null];
  // The address lags a moment behind the page, so on a reload the tab's own saved state is the truer one.
  const reloaded =
    (performance.getEntriesByType("navigation")[0] as PerformanceNavigationTiming | undefined)?.type === "reload";
  const fail = (error: unknown) => setState({ connection: "none", sourceProblem: messageOf(error) });
  const replayAt = query.get("replay") ?? (remembered ? undefined : replays[0]?.url);
  setState({ replays });

  if (replayAt) openReplayAt(replayAt, linked).catch(fail);
  else if (typeof embedded === "string") openReplay(embedded, document.title, linked).catch(fail);
  else if (remembered && !query.has("token")) openServer(withLatestToken(remembered), reloaded ? null : linked);
  else if (listed || !location.protocol.startsWith("http")) setState({ connection: "none" });
  else {
    // The token moves out of the address, so that a link to the view can be shared without it.
    const address = parseAddress(location.href);
    if (address.token) lastAddress.write(address);
    replaceAddress((url) => url.searchParams.delete("token"));
    openServer(address.token ? address : withLatestToken(address), reloaded ? null : linked);
  }
}

export function keepAddressAndTab(): void {
  let timer: ReturnType<typeof setTimeout> | undefined;
  const save = () => {
    timer = undefined;
    const { loaded, status } = getState();
    if (loaded || (status && !status.loading && !status.model))
      replaceAddress((url) => (url.hash = toLink(getState())));
    keepInTab();
  };
  store.subscribe(() => (timer ??= setTimeout(save, SAVE_AFTER_MS)));
  addEventListener("pagehide", save);
  keepWorkAsItChanges();
  // A server that came back with another token has let another tab in, so this one can follow.
  addEventListener("storage", (event) => {
    const { connection, sourceName: base } = getState();
    const token = knownToken(base);
    if (["refused", "lost"].includes(connection) && token && token === event.newValue) openServer({ base, token });
  });
  addEventListener("hashchange", ({ newURL }) => {
    const linked = fromLink(new URL(newURL).hash); // by now the page may have written its own address again
    if (linked) followLink(linked);
  });
}
