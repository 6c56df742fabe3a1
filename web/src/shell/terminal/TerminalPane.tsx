import "@xterm/xterm/css/xterm.css";

import { type ReactNode, useEffect, useRef } from "react";

import { setState } from "../state/store";
import { TerminalSession } from "./terminalSession";
import { useFields } from "../widgets/useFields";

export function TerminalPane(): ReactNode {
  const { terminalOpen } = useFields("terminalOpen");
  const element = useRef<HTMLDivElement>(null);
  useEffect(() => {
    const session = element.current && new TerminalSession(element.current);
    return () => session?.close();
  }, []);
  return (
    <div className="terminal-pane">
      <button
        type="button"
        className="terminal-title"
        aria-expanded={terminalOpen}
        onClick={() => setState({ terminalOpen: !terminalOpen })}
      >
        Terminal <kbd>`</kbd>
        <span className="grow" />
        {terminalOpen ? "hide" : "show"}
      </button>
      <div className="terminal-body" hidden={!terminalOpen}>
        <div ref={element} />
      </div>
    </div>
  );
}
