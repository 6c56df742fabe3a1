/** Explore's part of the header: a prompt to run or continue. */

import { type ReactNode, type SyntheticEvent, useEffect, useState } from "react";

import { ThinkingSwitch } from "../chat/ThinkingSwitch";
import { DEFAULT_TOKENS } from "./commands/running";
import { quote } from "../charts/text";
import { typedPrompt } from "./state/select";
import { Attachment } from "../shell/Attachment";
import { Action, click } from "../shell/widgets/controls";
import { useFields, useSelect } from "../shell/widgets/useFields";

let unsent = false;

/** Whether an example may take the box. It asks if that would lose a prompt that was typed and never run. */
export const mayReplacePrompt = (): boolean => !unsent || confirm("Replace the prompt that you typed and haven't run?");

/** The box follows the run on show, except while it is being typed in. */
function useDraft() {
  const shown = useSelect(typedPrompt);
  const [draft, setDraft] = useState({ ...shown, typing: false, touched: false });
  if (draft.origin !== shown.origin)
    setDraft({ ...draft, ...(draft.typing ? { origin: shown.origin } : { ...shown, touched: false }) });
  useEffect(() => {
    unsent = Boolean(draft.text) && draft.text !== shown.text && draft.touched;
  });
  return [draft, (changes: Partial<typeof draft>) => setDraft((before) => ({ ...before, ...changes }))] as const;
}

function Check(props: { name: string; meaning: string; on: boolean; set(on: boolean): void }): ReactNode {
  return (
    <label className="row" title={props.meaning}>
      <input type="checkbox" checked={props.on} onChange={({ target }) => props.set(target.checked)} /> {props.name}
    </label>
  );
}

/** `prompt` is the command's arguments, or null if there is nothing to continue. */
function Generate({ prompt }: { prompt: string | null }): ReactNode {
  const { busy } = useFields("busy");
  const [tokens, setTokens] = useState(String(DEFAULT_TOKENS));
  return (
    <>
      {busy ? (
        <Action line="cancel" className="working">
          {busy.label}… Stop
        </Action>
      ) : (
        <Action line={`generate ${prompt ?? '""'} --max_tokens ${tokens}`} disabled={prompt === null}>
          Generate
        </Action>
      )}
      <label className="row faint">
        <input
          type="number"
          aria-label="Tokens to generate"
          min={1}
          value={tokens}
          onChange={({ target }) => setTokens(target.value)}
        />{" "}
        tokens
      </label>
    </>
  );
}

const TILES = "Also cut the image into tiles: more detail, many more tokens";
const CHAT = "Send the prompt as a user's turn, through the chat template";

export function PromptBox(): ReactNode {
  const { status, busy, attached } = useFields("status", "busy", "attached");
  const [[draft, change], [tiles, setTiles]] = [useDraft(), useState(false)];
  const task = status?.model?.task ?? "text";
  const [image, classifies] = [task === "text" ? null : attached, task === "classify"];
  const [text, chats] = [classifies ? "" : (draft.text ?? ""), status?.chat && !image];
  const tiling = image && status?.tiling ? ` --tiles ${tiles ? "on" : "off"}` : "";
  const prompt = classifies ? "" : `${quote(text)}${draft.chat && chats ? " --chat" : ""}${tiling}`;
  const able = Boolean(image ?? text) && busy === null;
  const submit = (event: SyntheticEvent) => {
    event.preventDefault();
    if (able) click(`run ${prompt}`);
  };
  return (
    <form className="row grow prompt-box" onSubmit={submit}>
      {task !== "text" && <Attachment image={image} />}
      {tiling && <Check name="tiles" meaning={TILES} on={tiles} set={setTiles} />}
      <textarea
        rows={1}
        className={draft.touched ? "grow mono" : "grow mono one-line"}
        onKeyDown={(event) =>
          event.key === "Enter" && !event.shiftKey && !event.nativeEvent.isComposing && submit(event)
        }
        aria-label="Prompt"
        disabled={classifies}
        placeholder={classifies ? "Attach or drop an image, and press Run" : "Type a prompt, and press Enter"}
        value={text}
        onChange={({ target }) => change({ text: target.value })}
        onFocus={() => change({ typing: true, touched: true })}
        onBlur={() => change({ typing: false })}
      />
      {chats && <Check name="chat" meaning={CHAT} on={draft.chat} set={(chat) => change({ chat })} />}
      {(image ?? (chats && draft.chat)) && <ThinkingSwitch />}
      <button type="submit" className="primary" disabled={!able}>
        Run
      </button>
      <Generate prompt={able && !classifies ? prompt : null} />
    </form>
  );
}
