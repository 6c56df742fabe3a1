/** The shell that the workspaces share. */

import type { DragEvent, ReactNode } from "react";

import { attachImage } from "./commands/models";
import { UnreadPairs } from "../probe/commands/pairFiles";
import { loadPairs } from "../probe/commands/pairs";
import { print } from "./commands/registry";
import { openCorpus } from "../prune/corpusFile";
import { PreviewBadge } from "../prune/PreviewBadge";
import { messageOf } from "../api/source";
import { openReplayFile } from "./state/opening";
import { getState, setState } from "./state/store";
import { Banner } from "./Banner";
import { Header } from "./Header";
import { Help } from "./Help";
import { TerminalPane } from "./terminal/TerminalPane";
import { useFields } from "./widgets/useFields";
import { WORKSPACES } from "./workspaces";

/** A replay can be JSON too, so a .json file is taken for pairs only in Probe. */
const holdsPairs = ({ name }: File): boolean =>
  /\.(csv|tsv|jsonl|ndjson)$/i.test(name) || (getState().workspace === "probe" && !/\.html?$/i.test(name));

function openFile(file: File | undefined, asPairs = false): void {
  if (!file) return;
  const opening = file.type.startsWith("image/")
    ? attachImage(file, file.name)
    : asPairs
      ? loadPairs(file, file.name)
      : openReplayFile(file, file.name).then(() => `Opened ${file.name}.`);
  setState({ notice: null });
  opening.then(
    (text) => print({ kind: "result", text }),
    (error: unknown) => error instanceof UnreadPairs || setState({ notice: messageOf(error) }),
  );
}

function onDrag(event: DragEvent): void {
  if (!event.dataTransfer.types.includes("Files")) return;
  event.preventDefault();
  const file = event.dataTransfer.files[0];
  if (event.type !== "drop" || !file) return;
  if (getState().workspace === "prune" && !/\.html?$/i.test(file.name)) openCorpus(file);
  else openFile(file, holdsPairs(file));
}

export function App(): ReactNode {
  const { workspace } = useFields("workspace");
  const { Stage, Panel } = WORKSPACES[workspace];
  return (
    <div className="app" data-workspace={workspace} onDragOver={onDrag} onDrop={onDrag}>
      <Header />
      <main>
        <Banner />
        <PreviewBadge />
        <Stage />
      </main>
      <aside>
        <div className="panel">
          <Panel />
        </div>
        <TerminalPane />
      </aside>
      <Help />
      <input
        id="file-picker"
        type="file"
        accept=".html,.json,image/*"
        hidden
        onChange={({ target }) => (openFile(target.files?.[0]), (target.value = ""))}
      />
      <input
        id="pairs-picker"
        type="file"
        accept=".csv,.tsv,.txt,.json,.jsonl,.ndjson"
        hidden
        onChange={({ target }) => (openFile(target.files?.[0], true), (target.value = ""))}
      />
    </div>
  );
}
