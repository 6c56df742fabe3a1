/** The top bar: workspaces, the model picker, the workspace's own controls and the menu. */

import type { ReactNode } from "react";

import { bytes, quote } from "../charts/text";
import { setState } from "./state/store";
import { Action, click } from "./widgets/controls";
import { Menu } from "./Menu";
import { useFields } from "./widgets/useFields";
import { workspaceNamed, workspaces } from "./workspaces";

function ModelPicker(): ReactNode {
  const { status, models } = useFields("status", "models");
  const choose = (value: string) => {
    const name = value === ":other" ? prompt("A Hugging Face model id, or a folder on the server:")?.trim() : value;
    if (name)
      click(name === ":unload" ? "unload" : name === ":info" ? "info" : `load ${/\s/.test(name) ? quote(name) : name}`);
  };
  const shown = status?.loading
    ? `Loading ${status.loading.name}…`
    : (status?.model?.id.split("/").at(-1) ?? "Choose a model…");
  return (
    <select
      className="model-picker"
      aria-label="Model"
      value=""
      disabled={!status || Boolean(status.loading)}
      onChange={(event) => choose(event.target.value)}
    >
      <option value="" hidden>
        {shown}
      </option>
      {models.map(({ id, note, size_mb, on_disk, loaded }) => (
        <option key={id} value={id} disabled={loaded}>
          {[id, `${bytes(size_mb * 1e6)}${on_disk ? ", on disk" : " to download"}`, note].filter(Boolean).join(" · ")}
        </option>
      ))}
      <option value=":other">Another model…</option>
      {status?.model && <option value=":info">Describe this model</option>}
      {status?.model && <option value=":unload">Unload this model</option>}
    </select>
  );
}

function CheckBadge(): ReactNode {
  const { status } = useFields("status");
  if (!status?.model) return null;
  const failed = status.check?.some((row) => !row.ok);
  return (
    <Action line="check" className={failed ? "problem" : "small"}>
      {failed ? "✗ check failed" : status.check ? "✓ checked" : "check"}
    </Action>
  );
}

export function Header(): ReactNode {
  const { connection, sourceName, loaded, workspace } = useFields("connection", "sourceName", "loaded", "workspace");
  const { Bar, liveOnly } = workspaceNamed(workspace);
  const live = connection !== "replay" && connection !== "none";
  return (
    <header className="top">
      <h1>Rikugan</h1>
      <nav aria-label="Workspaces">
        {workspaces().map(({ name, title, question }) => (
          <button
            key={name}
            type="button"
            aria-current={name === workspace ? "page" : undefined}
            title={question}
            onClick={() => click(`workspace ${name}`)}
          >
            {title}
          </button>
        ))}
      </nav>
      <div className="bar">
        {live && <ModelPicker />}
        {live && <CheckBadge />}
        {!live && (
          <span className="grow faint clip">{loaded && `Replay of ${loaded.info.model.id} · ${sourceName}`}</span>
        )}
        {(live || !liveOnly) && <Bar />}
      </div>
      <Menu />
      <button
        type="button"
        aria-label="Help"
        title="Keys and commands (?)"
        onClick={() => setState({ helpOpen: true })}
      >
        ?
      </button>
    </header>
  );
}
