/** Where a server is, from anything that a user might paste: ws:// or http://, with or without a token. */

import { Refusal } from "./source";

export interface Address {
  /** http(s), ending in a slash. */
  base: string;
  token: string | null;
}

export function parseAddress(text: string): Address {
  const spelled = /^[a-z]+:\/\//i.test(text) ? text.replace(/^ws/i, "http") : `http://${text}`;
  const url = URL.canParse(spelled) ? new URL(spelled) : null;
  if (!url || !["http:", "https:"].includes(url.protocol)) {
    throw new Refusal(`"${text}" is not a server's address. Give one like http://localhost:8080/?token=…`);
  }
  const folder = url.pathname.replace(/\/(ws|index\.html)?$/, "");
  return { base: `${url.origin}${folder}/`, token: url.searchParams.get("token") };
}

const LOOPBACK = /^(https?:\/\/)(localhost|127\.0\.0\.1|\[::1\])(?=[:/])/;

/** The server prints 127.0.0.1, and a page that was opened as localhost may reach it only by that name. */
export function asNamedBy(origin: string, address: Address): Address {
  const name = LOOPBACK.exec(`${origin}/`)?.[2];
  const base = name ? address.base.replace(LOOPBACK, `$1${name}`) : address.base;
  return base.startsWith(`${origin}/`) ? { ...address, base } : address;
}

export function socketUrl({ base, token }: Address): string {
  return `${base.replace(/^http/, "ws")}ws${token ? `?token=${encodeURIComponent(token)}` : ""}`;
}
