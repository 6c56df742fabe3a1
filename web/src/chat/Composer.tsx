/** The message box. Its text stays until the server has taken it, so a refusal loses nothing. */

import type { ReactNode } from "react";

import { quote } from "../charts/text";
import { withChat } from "./state/reducers";
import { unfinishedReply } from "./state/select";
import { setState } from "../shell/state/store";
import { Action, NumberField, submitting } from "../shell/widgets/controls";
import { useFields } from "../shell/widgets/useFields";
import { ThinkingSwitch } from "./ThinkingSwitch";
import { Attachment } from "../shell/Attachment";

const SETTINGS = [
  { name: "max_tokens", label: "tokens", step: 1 },
  { name: "temperature", label: "temp.", step: 0.1 },
  { name: "seed", label: "seed", step: 1 },
] as const;

export function Composer(): ReactNode {
  const state = useFields("chat", "heardProblems", "status", "busy", "connection");
  const { chat, status, busy, connection } = state;
  const working = busy?.label ?? (unfinishedReply(state) ? "Replying" : null);
  const able = connection === "open" && Boolean(status?.lenses.length) && !working && chat.draft.trim() !== "";
  const submit = submitting(able && `chat ${quote(chat.draft)}`);
  const plain = status?.model && status.lenses.length > 0 && !status.chat;
  return (
    <div className="composer row">
      <form className="row grow" onSubmit={submit}>
        {status?.model?.traits.reads_images && status.lenses.length > 0 && <Attachment />}
        <textarea
          rows={1}
          className="grow"
          aria-label="Message"
          dir="auto"
          placeholder={plain ? "Text to continue (no chat template)" : "Type a message, and press Enter"}
          value={chat.draft}
          onChange={({ target }) => setState((now) => withChat(now, { draft: target.value }))}
          onKeyDown={(event) =>
            event.key === "Enter" && !event.shiftKey && !event.nativeEvent.isComposing && submit(event)
          }
        />
        {working ? (
          <Action line="cancel" className="working">
            {working}… Stop
          </Action>
        ) : (
          <button type="submit" className="primary" disabled={!able}>
            Send
          </button>
        )}
      </form>
      <ThinkingSwitch />
      {SETTINGS.map(({ name, label, step }) => (
        <NumberField
          key={name}
          label={label}
          value={chat.sampling[name]}
          step={step}
          command={(value) => `sampling --${name} ${value || '""'}`}
        />
      ))}
      <Action line="chat new" disabled={!chat.turns.length || busy !== null}>
        New chat
      </Action>
    </div>
  );
}
