/** The token that the page's own server last accepted. Every tab of that origin shares it, so a link needs none. */

import type { Address } from "./address";

const key = (base: string) => `rikugan.token ${base}`;

export function rememberToken({ base, token }: Address): void {
  try {
    // Another origin's token stays with the tab: a static site may share its origin with strangers' pages.
    if (token && base.startsWith(`${location.origin}/`)) localStorage.setItem(key(base), token);
  } catch {
    // storage is refused, and only this tab has the token
  }
}

export function knownToken(base: string): string | null {
  try {
    return localStorage.getItem(key(base));
  } catch {
    return null;
  }
}
