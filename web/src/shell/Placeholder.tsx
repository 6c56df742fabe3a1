/** What stands in for a workspace while there is nothing to show. Each state says what to do next. */

import type { ReactNode } from "react";

import { bytes, quote } from "../charts/text";
import type { JobStatus } from "../api/messages.generated";
import { askToConnect } from "./widgets/ask";
import { Action } from "./widgets/controls";
import { useFields } from "./widgets/useFields";

export function Progress({ loading: { subject, detail, done, total } }: { loading: JobStatus }): ReactNode {
  return (
    <>
      <span>
        {subject}: {detail.toLowerCase() || "starting"}
        {total ? `, ${bytes(done)} of ${bytes(total)}` : "…"}
      </span>
      <progress value={total ? done / total : undefined} />
      <Action line="cancel load">Cancel</Action>
    </>
  );
}

function Contents(): ReactNode {
  const { connection, status, sourceName, sourceProblem, models, replays } = useFields(
    "connection",
    "status",
    "sourceName",
    "sourceProblem",
    "models",
    "replays",
  );
  const connect = (
    <button type="button" onClick={askToConnect}>
      Connect to a server…
    </button>
  );
  if (connection === "refused")
    return (
      <>
        <h2>The server refused this page</h2>
        <p>{sourceProblem}</p>
        {connect}
      </>
    );
  if (connection === "lost") {
    return (
      <>
        <h2>No server answers</h2>
        <p>
          Start one with <code>rikugan serve</code>. This page keeps trying {sourceName}
        </p>
        {connect}
      </>
    );
  }
  if (connection === "none") {
    return (
      <>
        <h2>{sourceProblem ? "The replay can't be opened" : "Nothing is open"}</h2>
        <p>{sourceProblem ?? "Drop a replay on this page, or connect to a running server."}</p>
        {replays.map(({ title, url }) => (
          <Action key={url} line={`replay ${quote(url)}`}>
            {title}
          </Action>
        ))}
        {connect}
      </>
    );
  }
  if (status?.loading)
    return (
      <>
        <h2>Loading the model</h2>
        <Progress loading={status.loading} />
      </>
    );
  if (!status || status.model) return <h2>Opening…</h2>;
  return (
    <>
      <h2>{status.load_error ? "The model didn't load" : "No model is loaded"}</h2>
      <p>{status.load_error ?? "Choose one to begin."}</p>
      {models.slice(0, 3).map(({ id }) => (
        <Action key={id} line={`load ${id}`}>
          Load {id}
        </Action>
      ))}
    </>
  );
}

export const Placeholder = (): ReactNode => (
  <div className="stage">
    <div className="placeholder" role="status">
      <Contents />
    </div>
  </div>
);
