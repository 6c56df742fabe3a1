/** The questions about a token that was clicked in a circuit. */

import { type ReactNode, useEffect } from "react";
import { useStore } from "zustand";

import type { Loaded } from "../../../shell/state/store";
import { Action, click } from "../../../shell/widgets/controls";
import { whyNextLine, whyTokenLine } from "../../../why/lines";
import { offer } from "../pointer";
import { wordText } from "./ends";

const close = () => offer.setState({ token: null });

export function TokenOffer({ loaded: { info } }: { loaded: Loaded }): ReactNode {
  const { token, x, y } = useStore(offer);
  useEffect(() => {
    const stop = new AbortController();
    const outside = (event: Event) => {
      const inside = event.target instanceof Element && event.target.closest(".token-offer");
      if (!inside || (event instanceof KeyboardEvent && event.key === "Escape")) close();
    };
    for (const name of ["pointerdown", "wheel", "keydown", "resize"])
      addEventListener(name, outside, { signal: stop.signal, capture: true, passive: true });
    return () => (stop.abort(), close());
  }, []);
  // Nothing is predicted before an image has been read whole.
  const first = info.image ? Math.max(...info.image.positions) : 0;
  if (token === null || token < first || token >= info.n_positions || info.model.traits.pooled) return null;
  const { generates } = info.model.traits;
  const ask = (line: string) => (close(), click(line));
  const place = (box: HTMLElement | null) => {
    if (!box) return;
    const furthest = document.documentElement.clientWidth - box.offsetWidth - 4;
    box.style.left = `${Math.max(4, Math.min(x - box.offsetWidth / 2, furthest))}px`;
    box.style.top = `${y - box.offsetHeight * 1.7}px`;
  };
  return (
    <div className="token-offer segments" role="group" aria-label="Ask about this token" ref={place}>
      {generates && token > first && (
        <Action line={whyTokenLine(token)} perform={ask}>
          Why <code>{wordText(info.tokens[token])}</code>?
        </Action>
      )}
      <Action line={whyNextLine(token)} perform={ask}>
        Why its guess {generates ? "after it" : "here"}?
      </Action>
    </div>
  );
}
