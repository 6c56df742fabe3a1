/** Keeps the queries that the parts declare in step with the state. */

import { type Query, QuerySlots, retryFailed } from "../../api/queries";
import type { Route, RouteAnswer, RouteRequest } from "../../api/routes";
import { parts } from "../workspaces";
import { server } from "./sources";
import { getState, store } from "./store";

const slots = new QuerySlots();

export const queriesSettled = (prefix?: string): Promise<void> => slots.settled(prefix);

/** While the connection is down nothing is wanted, so all is asked for anew when it is back. */
export function syncQueries(): void {
  const state = getState();
  const open = state.connection === "open" || state.connection === "replay";
  slots.want(open ? Object.assign({}, ...parts.map((part) => part.queries?.(state))) : {});
}

export function keepFetching(): void {
  store.subscribe((state, before) => {
    syncQueries();
    // A recording that has just been made again may answer what failed before.
    if (state.loaded !== before.loaded) retryFailed();
  });
}

/** A route's query. `dependsOn` is whatever else would change its answer, such as the model. */
export function routeQuery<R extends Route>(
  route: R,
  request: RouteRequest<R>,
  dependsOn: unknown = null,
  show?: Query<RouteAnswer<R>>["show"],
): Query<RouteAnswer<R>> {
  return {
    key: [route, request, dependsOn],
    fetch: () => server().json<Route>(route, request as never) as Promise<never>,
    show,
  };
}
