/** The server's REST routes, as generated from its OpenAPI description. A wrong path, parameter or body fails to compile. */

import type { Routes } from "./messages.generated";

/** Such as "GET /indexes/{key}/search". */
export type Route = keyof Routes;
/** The parameters of its path and of its query, by name, and its `body`. */
export type RouteRequest<R extends Route> = Routes[R]["request"];
export type RouteAnswer<R extends Route> = Routes[R]["answer"];
/** The request may be left out if nothing in it is required. */
export type Asking<R extends Route> =
  object extends RouteRequest<R> ? [request?: RouteRequest<R>] : [request: RouteRequest<R>];

/** `path` is relative to the server's address. A parameter that is null is left out. */
export function spell(route: Route, request: object = {}): { method: string; path: string; body: unknown } {
  const [method = "", template = ""] = route.split(" /");
  const { body, ...given } = request as Record<string, unknown>;
  const path = template.replace(/\{(\w+)\}/g, (_, name: string) => encodeURIComponent(String(given[name])));
  const others = Object.entries(given).filter(
    ([name, value]) => (value ?? null) !== null && !template.includes(`{${name}}`),
  );
  const query = new URLSearchParams(
    others.flatMap(([name, value]) => [value].flat().map((each) => [name, String(each)])),
  );
  return { method, path: query.size ? `${path}?${query}` : path, body };
}
