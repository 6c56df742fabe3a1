/** The top bar: workspaces, the model picker, the prompt box and the menu. */

import { type ReactNode, type SyntheticEvent, useState } from "react";

import { DEFAULT_TOKENS } from "../commands/running";
import { bytes, quote } from "../picture/text";
import { setState } from "../state/store";
import { Action, click } from "./controls";
import { Menu } from "./Menu";
import { useFields } from "./useFields";
import { WORKSPACES } from "./workspaces";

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

function PromptBox(): ReactNode {
  const { status, busy, attached } = useFields("status", "busy", "attached");
  const [tiles, setTiles] = useState(false);
  const task = status?.model?.task ?? "text";
  const image = task === "text" ? null : attached;
  const [text, setText] = useState("");
  const [tokens, setTokens] = useState(String(DEFAULT_TOKENS));
  const [chat, setChat] = useState(false);
  const tiling = image && status?.tiling ? ` --tiles ${tiles ? "on" : "off"}` : "";
  const prompt = task === "classify" ? "" : `${quote(text)}${chat && status?.chat && !image ? " --chat" : ""}${tiling}`;
  const submit = (event: SyntheticEvent) => {
    event.preventDefault();
    if (!unable) click(`run ${prompt}`);
  };
  const unable = !(image || (text && task !== "classify")) || busy !== null;
  return (
    <form className="row grow" onSubmit={submit}>
      {task !== "text" && (
        <Action line={image ? "attach off" : "attach"} className="attachment">
          {image ? (
            <>
              <img alt={image.name} src={`data:image/jpeg;base64,${image.preview}`} /> ✕
            </>
          ) : (
            "Attach image"
          )}
        </Action>
      )}
      {tiling && (
        <label className="row" title="Also cut the image into tiles: more detail, many more tokens">
          <input type="checkbox" checked={tiles} onChange={(event) => setTiles(event.target.checked)} /> tiles
        </label>
      )}
      <textarea
        rows={1}
        className="grow mono"
        onKeyDown={(event) =>
          event.key === "Enter" && !event.shiftKey && !event.nativeEvent.isComposing && submit(event)
        }
        aria-label="Prompt"
        disabled={task === "classify"}
        placeholder={task === "classify" ? "Attach or drop an image, and press Run" : "Type a prompt, and press Enter"}
        value={text}
        onChange={(event) => setText(event.target.value)}
      />
      {status?.chat && !image && (
        <label className="row" title="Send the prompt as a user's turn, through the chat template">
          <input type="checkbox" checked={chat} onChange={(event) => setChat(event.target.checked)} /> chat
        </label>
      )}
      <button type="submit" className="primary" disabled={unable}>
        Run
      </button>
      {busy ? (
        <Action line="cancel" className="working">
          {busy.label}… Stop
        </Action>
      ) : (
        <Action line={`generate ${prompt} --max_tokens ${tokens}`} disabled={unable || task === "classify"}>
          Generate
        </Action>
      )}
      <label className="row faint">
        <input
          type="number"
          aria-label="Tokens to generate"
          min={1}
          value={tokens}
          onChange={(event) => setTokens(event.target.value)}
        />{" "}
        tokens
      </label>
    </form>
  );
}

export function Header(): ReactNode {
  const { connection, sourceName, loaded } = useFields("connection", "sourceName", "loaded");
  const live = connection !== "replay" && connection !== "none";
  return (
    <header className="top">
      <h1>Rikugan</h1>
      <nav aria-label="Workspaces">
        {WORKSPACES.map(({ name, question }) => (
          <span key={name} aria-current="page" title={question}>
            {name}
          </span>
        ))}
      </nav>
      {live && <ModelPicker />}
      {live && <CheckBadge />}
      {live ? (
        <PromptBox />
      ) : (
        <span className="grow faint clip">{loaded && `Replay of ${loaded.info.model.id} · ${sourceName}`}</span>
      )}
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
