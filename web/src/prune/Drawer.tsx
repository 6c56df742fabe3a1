/** The export drawer: the plan in three equal forms, and the button that writes the model. */

import { type ReactNode, useEffect, useRef, useState } from "react";

import { fetchQuery, keyOf, type Query } from "../api/queries";
import { messageOf } from "../api/source";
import { dispatch } from "../shell/commands";
import { type DocumentName, DOCUMENTS } from "./commands/pruneWork";
import { bytes, plural, quote } from "../charts/text";
import { isUsualText } from "./state/acting";
import { defaultFolder, pythonQuery } from "./state/documents";
import { distilledBy, isDistilling, isExporting, planSpec, planText } from "./state/select";
import type { Bench } from "./state/types";
import { useFields, useSelect } from "../shell/widgets/useFields";
import { Do, lastActor, perform } from "./input";
import { Pending } from "./Pending";

const TITLES: Record<DocumentName, string> = { plan: "Plan", command: "Command", python: "Python" };

function Outcome({ bench }: { bench: Bench }): ReactNode {
  const [job, progress] = [useSelect((state) => state.prune.lastExport), useSelect((state) => state.exportProgress)];
  if (!job) return null;
  const { outcome, folder } = job;
  if (!outcome)
    return (
      <Pending finding={progress ?? undefined} doing={`Evaluating, writing and verifying ${folder}`} stops="export" />
    );
  if (job.fingerprint !== bench.subject.fingerprint) return null;
  if (outcome.state === "stopped") return <p role="status">The export to {folder} was stopped, and left nothing.</p>;
  if (outcome.state === "failed") {
    return (
      <p className="failure problem" role="alert">
        {outcome.problem} Your plan is unchanged.
      </p>
    );
  }
  const { exported } = outcome;
  return (
    <div className="written" role="status">
      <p>
        ✓ Wrote the model {planText(job.plan, job.distilled)}, and verified it by loading it.{" "}
        <span className="faint" title={exported.files.join("\n")}>
          {plural(exported.files.length, "file")}, {bytes(exported.size_bytes)}
        </span>
      </p>
      <code>{exported.python || exported.folder}</code>
    </div>
  );
}

/** Null while it is on its way. What was fetched for another plan or folder is never shown. */
function useFetched(query: Query<string> | null): string | null {
  const [answer, setAnswer] = useState({ key: "", text: "" });
  const key = query && keyOf(query);
  useEffect(() => {
    if (!query || !key) return;
    const left = new AbortController();
    const show = (text: string) => void (left.signal.aborted || setAnswer({ key, text }));
    void fetchQuery(query, left.signal).catch(messageOf).then(show);
    return () => left.abort();
  }, [key]); // eslint-disable-line react-hooks/exhaustive-deps
  return answer.key === key ? answer.text : null;
}

function Forms({ bench, folder }: { bench: Bench; folder: string }): ReactNode {
  const state = useFields("status", "prune", "prunable");
  const [name, setName] = useState<DocumentName>("plan");
  const [copied, setCopied] = useState<string | null>(null);
  const python = useFetched(name === "python" ? pythonQuery(state, folder) : null);
  const text = name === "python" ? (python ?? "…") : DOCUMENTS[name].text(state, folder);
  const what = name === "plan" ? name : `${name} ${quote(folder)}`;
  const copy = () => void dispatch(`prune copy ${what}`, lastActor()).then(({ ok }) => setCopied(ok ? text : null));
  return (
    <>
      <div className="row">
        <div className="segments">
          {(Object.keys(TITLES) as DocumentName[]).map((each) => (
            <button key={each} type="button" aria-pressed={each === name} onClick={() => setName(each)}>
              {TITLES[each]}
            </button>
          ))}
        </div>
        <span className="grow" />
        <button type="button" onClick={copy}>
          {copied === text ? "Copied" : "Copy"}
        </button>
        <Do line={`prune download ${what}`}>Download</Do>
      </div>
      <pre className="mono" tabIndex={0} aria-label={TITLES[name]}>
        {text}
      </pre>
      {name !== "plan" && !isUsualText(bench.corpus.source) && (
        <p className="faint note">Run it in the folder that has {bench.corpus.name}.</p>
      )}
    </>
  );
}

function Contents({ bench }: { bench: Bench }): ReactNode {
  const [typed, setTyped] = useState<string | null>(null);
  const place = useSelect((state) => state.prunable?.export_folder);
  const busy = useSelect(isExporting);
  const distilling = useSelect((state) => isDistilling(state, bench));
  const folder = (typed ?? defaultFolder(bench)).trim();
  return (
    <>
      <p>
        {bench.subject.id} {planText(planSpec(bench.plan, bench.corpus), distilledBy(bench) !== null)}.
        {distilling && " It can be exported when the distillation has ended."}
        {bench.distill?.stopped && " The distillation was stopped, and is left out."}
      </p>
      <form className="row" onSubmit={(event) => (event.preventDefault(), perform(`prune export ${quote(folder)}`))}>
        <input
          className="grow"
          aria-label="New folder"
          spellCheck={false}
          maxLength={255}
          value={typed ?? folder}
          onChange={({ target }) => setTyped(target.value)}
        />
        <button type="submit" className="primary" disabled={busy || distilling || !folder}>
          Export
        </button>
      </form>
      <p className="faint note">
        A new Hugging Face folder in {place}, on the server, with the tokenizer, the plan, its provenance and a model
        card.
      </p>
      <Outcome bench={bench} />
      <Forms bench={bench} folder={folder} />
    </>
  );
}

export function Drawer({ bench }: { bench: Bench }): ReactNode {
  const element = useRef<HTMLElement>(null);
  // An agent may open the drawer, but not take the focus: the next key would land in it.
  const byKey = bench.log.findLast(({ action }) => action.type === "open_export")?.input === "keyboard";
  useEffect(() => void (byKey && element.current?.focus()), [byKey]);
  return (
    <section className="drawer" hidden={bench.held !== null} aria-label="Export" tabIndex={-1} ref={element}>
      <div className="row">
        <h2 className="grow">Export the pruned model</h2>
        <Do line="prune drawer close" label="Close the drawer" hint="Esc">
          ✕
        </Do>
      </div>
      {bench.plan.drop.length ? (
        <Contents bench={bench} />
      ) : (
        <>
          <p className="faint">No layer is removed yet. Close this, and carry one to the tray.</p>
          <Outcome bench={bench} />
        </>
      )}
    </section>
  );
}
