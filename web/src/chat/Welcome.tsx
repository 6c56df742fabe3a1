/** The stage before the first message: what this is, examples, and a model that suits this machine. */

import type { ReactNode } from "react";

import { dispatch } from "../shell/commands";
import { bytes, quote } from "../charts/text";
import type { Status } from "../api/messages.generated";
import { shownLenses } from "./state/select";
import { getState } from "../shell/state/store";
import { askToConnect } from "../shell/widgets/ask";
import { Action } from "../shell/widgets/controls";
import { useFields } from "../shell/widgets/useFields";

const MESSAGES = [
  "What is the capital of the country where the Eiffel Tower stands?",
  "Which animal spins webs, and how many legs does it have?",
  "Write two lines about the sea at night.",
];
const OPENINGS = [
  "Fact: the capital of the country where the Eiffel Tower stands is",
  "The number of legs on the animal that spins webs is",
  "It was night, and the sea",
];

export function Recommended(): ReactNode {
  const { recommended, status, busy, connection } = useFields("recommended", "status", "busy", "connection");
  if (!recommended || !status || connection !== "open" || status.model?.id === recommended.id) return null;
  const { id, size_mb, on_disk, note, fetch_lens } = recommended;
  const load = async () => {
    const { ok } = await dispatch(`load ${id}`, "click");
    if (ok && fetch_lens && getState().status?.published_lens) await dispatch("lens fetch", "click");
  };
  return (
    <section className="recommended" aria-label="Recommended model">
      <h3>Recommended for this machine: {id.split("/").at(-1)}</h3>
      <p className="faint">{note}</p>
      <button type="button" className="primary" disabled={Boolean(status.loading ?? busy)} onClick={() => void load()}>
        Load it{fetch_lens ? " with its lens" : ""} ({bytes(size_mb * 1e6)}
        {on_disk ? ", on disk" : " to download"})
      </button>
    </section>
  );
}

function Obstacle({ model, load_error }: Status): ReactNode {
  return model ? (
    <>
      <h2>This model can't chat</h2>
      <p>
        {model.id} {model.traits.generates ? "has no tokenizer" : `is ${model.traits.noun}, and doesn't write text`}.
        Explore can show it; for Chat, load a language model.
      </p>
    </>
  ) : (
    <>
      <h2>{load_error ? "The model didn't load" : "No model is loaded"}</h2>
      <p>{load_error ?? "Load one to begin."}</p>
    </>
  );
}

function Invitation({ status }: { status: Status }): ReactNode {
  const state = useFields("chat", "heard", "status", "busy", "connection");
  const [lens] = shownLenses(state);
  if (!lens) return <Obstacle {...status} />;
  return (
    <>
      <h2>
        Read the words a model <span className="word generating">doesn't say</span>
      </h2>
      <p>
        As it reads and replies, a lens turns {lens.layers.length} of its layers into words. Rewind to any token, change
        one of them, and see what it says instead.
      </p>
      {!status.chat && <p>This model has no chat template, so this is plain continuation: it carries on your text.</p>}
      <div className="examples" role="group" aria-label="Examples">
        {(status.chat ? MESSAGES : OPENINGS).map((text) => (
          <Action key={text} line={`chat ${quote(text)}`} disabled={state.busy !== null || state.connection !== "open"}>
            {text}
          </Action>
        ))}
      </div>
    </>
  );
}

export function Welcome(): ReactNode {
  const { status } = useFields("status");
  return (
    <div className="stage">
      <div className="placeholder welcome">
        {status ? (
          <Invitation status={status} />
        ) : (
          <>
            <h2>This replay holds no chat</h2>
            <p>
              It is one recording. To chat, start <code>rikugan serve</code> and connect to it.
            </p>
            <button type="button" onClick={askToConnect}>
              Connect to a server…
            </button>
            <Action line="workspace explore">Back to the recording</Action>
          </>
        )}
        <Recommended />
      </div>
    </div>
  );
}
