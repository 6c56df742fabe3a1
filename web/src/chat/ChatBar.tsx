/** Chat's part of the header: how the lens is shown. */

import type { ReactNode } from "react";

import { Action } from "../shell/widgets/controls";
import { useFields } from "../shell/widgets/useFields";

export function ChatBar(): ReactNode {
  const { view, word, damping, calligram, hold } = useFields("chat").chat;
  return (
    <div className="row chat-bar">
      <div className="segments">
        <Action line="view cloud" hint="T" pressed={view === "cloud"}>
          Cloud
        </Action>
        <Action line="view trace" hint="T" pressed={view === "trace"} disabled={!word}>
          Trace
        </Action>
      </div>
      <div className="segments">
        <Action line="damping on" hint="R" pressed={damping}>
          Damped
        </Action>
        <Action line="damping off" hint="R" pressed={!damping}>
          Raw
        </Action>
      </div>
      <Action line={`calligram ${calligram ? "off" : "on"}`} pressed={calligram}>
        Calligram
      </Action>
      <Action line={`hold ${hold ? "off" : "on"}`} pressed={hold}>
        Hold the reply
      </Action>
    </div>
  );
}
