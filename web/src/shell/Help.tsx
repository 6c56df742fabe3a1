/** The keys, and every command in the registry. */

import { Fragment, type ReactNode, useEffect, useRef } from "react";

import { allCommands } from "./commands";
import { setState } from "./state/store";
import { Action } from "./widgets/controls";
import { KEYS } from "./keys";
import { useFields } from "./widgets/useFields";
import { workspaceNamed } from "./workspaces";

export function Help(): ReactNode {
  const { helpOpen, connection, workspace } = useFields("helpOpen", "connection", "workspace");
  const dialog = useRef<HTMLDialogElement>(null);
  useEffect(() => (helpOpen ? dialog.current?.showModal() : dialog.current?.close()), [helpOpen]);
  const close = () => setState({ helpOpen: false });
  return (
    <dialog
      ref={dialog}
      className="help"
      aria-label="Help"
      onClose={close}
      onClick={(event) => (event.target as HTMLElement).matches("dialog, button") && close()}
    >
      <div>
        <header className="row">
          <h2 className="grow">Keys and commands</h2>
          {connection === "open" && <Action line="tour">Take the tour</Action>}
          <button type="button">Close</button>
        </header>
        <dl className="keys">
          {[...KEYS, ...workspaceNamed(workspace).keys.meanings].map(([key, meaning]) => (
            <div key={key}>
              <dt>
                <kbd>{key}</kbd>
              </dt>
              <dd>{meaning}</dd>
            </div>
          ))}
        </dl>
        <dl className="commands">
          {allCommands().map(({ name, usage, summary }) => (
            <Fragment key={name}>
              <dt className="mono">{usage}</dt>
              <dd>{summary}</dd>
            </Fragment>
          ))}
        </dl>
      </div>
    </dialog>
  );
}
