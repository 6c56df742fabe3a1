/** Explore's part of the header: a prompt to run or continue. */

import { type ReactNode, type RefObject, type SyntheticEvent, useEffect, useRef, useState } from "react";

import { ThinkingSwitch } from "../chat/ThinkingSwitch";
import { DEFAULT_TOKENS } from "./commands/running";
import { quote } from "../charts/text";
import { typedPrompt } from "./state/select";
import { Attachment } from "../shell/Attachment";
import { Action, click } from "../shell/widgets/controls";
import { useFields, useSelect } from "../shell/widgets/useFields";
import { imagesOf } from "../shell/state/images";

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

const Stop = ({ label }: { label: string }): ReactNode => (
  <Action line="cancel" className="working">
    {label}… Stop
  </Action>
);

interface MaskProps {
  mask: string;
  box: RefObject<HTMLTextAreaElement | null>;
  write(text: string): void;
}

/** Puts the mask in place of the selected words, or at the cursor. */
function MaskButton({ mask, box, write }: MaskProps): ReactNode {
  const insert = () => {
    const field = box.current;
    if (!field) return;
    const { value, selectionStart: start, selectionEnd: end } = field;
    const [before, after] = [value.slice(0, start), value.slice(end)];
    const spaced = (/[\p{L}\p{N}]$/u.test(before) ? " " : "") + mask + (/^[\p{L}\p{N}]/u.test(after) ? " " : "");
    field.setRangeText(spaced, start, end, "end");
    field.focus();
    write(field.value);
  };
  return (
    <button type="button" title="In place of the selected words, or at the cursor" onClick={insert}>
      Insert {mask}
    </button>
  );
}

/** `prompt` is the command's arguments, or null if there is nothing to continue. */
function Generate({ prompt }: { prompt: string | null }): ReactNode {
  const { busy } = useFields("busy");
  const [tokens, setTokens] = useState(String(DEFAULT_TOKENS));
  return (
    <>
      {busy ? (
        <Stop label={busy.label} />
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
  const { reads_text = true, reads_images = false, generates = true } = status?.model?.traits ?? {};
  const [image, box] = [imagesOf({ status, attached }).length > 0, useRef<HTMLTextAreaElement>(null)];
  const [text, chats] = [reads_text ? (draft.text ?? "") : "", status?.chat && !image];
  const tiling = image && status?.tiling ? ` --tiles ${tiles ? "on" : "off"}` : "";
  const prompt = !reads_text ? "" : `${quote(text)}${draft.chat && chats ? " --chat" : ""}${tiling}`;
  const able = (image || text !== "") && busy === null;
  const plain = status?.model?.layers[0]?.role ? "Type a source, and press Generate" : "Type a prompt, and press Enter";
  const hint = status?.mask ? `Type a text with ${status.mask} in it` : plain;
  const submit = (event: SyntheticEvent) => {
    event.preventDefault();
    if (able) click(`run ${prompt}`);
  };
  return (
    <form className="row grow prompt-box" onSubmit={submit}>
      {reads_images && <Attachment />}
      {tiling && <Check name="tiles" meaning={TILES} on={tiles} set={setTiles} />}
      <textarea
        ref={box}
        rows={1}
        className={draft.touched ? "grow mono" : "grow mono one-line"}
        onKeyDown={(event) =>
          event.key === "Enter" && !event.shiftKey && !event.nativeEvent.isComposing && submit(event)
        }
        aria-label="Prompt"
        disabled={!reads_text}
        placeholder={reads_text ? hint : "Attach or drop an image, and press Run"}
        value={text}
        onChange={({ target }) => change({ text: target.value })}
        onFocus={() => change({ typing: true, touched: true })}
        onBlur={() => change({ typing: false })}
      />
      {status?.mask && <MaskButton mask={status.mask} box={box} write={(text) => change({ text })} />}
      {chats && <Check name="chat" meaning={CHAT} on={draft.chat} set={(chat) => change({ chat })} />}
      {(image || (chats && draft.chat)) && <ThinkingSwitch />}
      <button type="submit" className="primary" disabled={!able}>
        Run
      </button>
      {generates ? <Generate prompt={able ? prompt : null} /> : busy && <Stop label={busy.label} />}
    </form>
  );
}
