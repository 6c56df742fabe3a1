/** Explore's part of the header: a prompt to run or continue. */

import { type ReactNode, type SyntheticEvent, useState } from "react";

import { DEFAULT_TOKENS } from "../commands/running";
import { quote } from "../picture/text";
import { Action, click } from "../ui/controls";
import { useFields } from "../ui/useFields";

export function PromptBox(): ReactNode {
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
