/** Prune's part of the header: the corpus, undo and redo, and the export drawer. */

import { type ReactNode, useRef } from "react";

import { bytes, quote } from "../charts/text";
import { usualText } from "./state/acting";
import { benchOf, isExporting } from "./state/select";
import type { Corpus } from "./state/types";
import { useFields, useSelect } from "../shell/widgets/useFields";
import { openCorpus } from "./corpusFile";
import { Do, perform } from "./input";

function CorpusPicker({ corpus }: { corpus: Corpus }): ReactNode {
  const { corpora, status } = useFields("corpora", "status");
  const usual = usualText(status?.model);
  const picker = useRef<HTMLInputElement>(null);
  const texts = corpora.filter(({ kind }) => kind !== "sampled");
  const listed = corpus.source === usual.source || texts.some(({ source }) => source === corpus.source);
  return (
    <>
      <select
        className="corpus-picker"
        aria-label="Corpus"
        title="The text that everything is measured on"
        value={corpus.source}
        onChange={({ target }) => perform(`prune corpus ${quote(target.value)}`)}
      >
        <option value={usual.source}>{usual.name}</option>
        {!listed && <option value={corpus.source}>{corpus.name}</option>}
        {texts.map(({ source, name, size_bytes }) => (
          <option key={source} value={source}>
            {name} · {bytes(size_bytes ?? 0)}
          </option>
        ))}
      </select>
      <button type="button" title="Measure on a text of your own" onClick={() => picker.current?.click()}>
        Upload a text…
      </button>
      <input
        id="corpus-picker"
        ref={picker}
        type="file"
        hidden
        onChange={({ target }) => (openCorpus(target.files?.[0]), (target.value = ""))}
      />
    </>
  );
}

export function PruneBar(): ReactNode {
  const [bench, exporting] = [useSelect(benchOf), useSelect(isExporting)];
  if (!bench) return <span className="grow" />;
  return (
    <div className="row grow prune-bar">
      <CorpusPicker corpus={bench.corpus} />
      <span className="grow" />
      <div className="segments">
        <Do line="prune undo" hint="U" disabled={!bench.past.length}>
          Undo
        </Do>
        <Do line="prune redo" hint="Y" disabled={!bench.future.length}>
          Redo
        </Do>
      </div>
      <Do
        line={`prune drawer ${bench.exportOpen ? "close" : "open"}`}
        hint="E"
        className="primary"
        pressed={bench.exportOpen}
      >
        {exporting ? "Exporting…" : "Export…"}
      </Do>
    </div>
  );
}
