/** The workspaces. Each fills part of the header, the stage and the side panel; the model and the terminal are shared. */

import type { ReactNode } from "react";

import { Chat } from "../chat/Chat";
import { ChatBar } from "../chat/ChatBar";
import { chatKeys } from "../chat/keys";
import { ChatPanel } from "../chat/panel/ChatPanel";
import { Explore } from "../explore/Explore";
import { exploreKeys } from "../explore/keys";
import { Panel } from "../explore/panel/Panel";
import { PromptBox } from "../explore/PromptBox";
import { probeKeys } from "../probe/keys";
import { ProbePanel } from "../probe/panel/ProbePanel";
import { Probe } from "../probe/Probe";
import { ProbeBar } from "../probe/ProbeBar";
import { pruneKeys } from "../prune/keys";
import { PrunePanel } from "../prune/panel/PrunePanel";
import { Prune } from "../prune/Prune";
import { PruneBar } from "../prune/PruneBar";
import type { State, WorkspaceName } from "./state/store";

export interface Keys {
  meanings: [key: string, meaning: string][];
  /** The command for a key, or null where it has nowhere to go. Letters come in lower case. */
  lineFor(key: string, state: State): string | null;
}

interface Workspace {
  title: string;
  question: string;
  Bar(): ReactNode;
  /** Whether the bar is of no use without a server. */
  liveOnly: boolean;
  Stage(): ReactNode;
  Panel(): ReactNode;
  keys: Keys;
  /** For the File menu. An `offline` one needs no server. */
  exports: { title: string; line: string; offline?: boolean }[];
}

const SCRIPT = { title: "Python script of this work", line: "export python" };

export const WORKSPACES: Record<WorkspaceName, Workspace> = {
  explore: {
    title: "Explore",
    question: "Where is the model working on this prompt?",
    Bar: PromptBox,
    liveOnly: true,
    Stage: Explore,
    Panel,
    keys: exploreKeys,
    exports: [
      { title: "Replay that opens anywhere (HTML)", line: "export recording html" },
      { title: "Recording (.rikugan)", line: "export recording" },
      { title: "Activations (safetensors)", line: "export activations" },
      { title: "Activations (npz)", line: "export activations npz" },
      SCRIPT,
      { title: "Screenshot (PNG)", line: "export screenshot", offline: true },
    ],
  },
  chat: {
    title: "Chat",
    question: "What is it about to say, and what if I change that?",
    Bar: ChatBar,
    liveOnly: false,
    Stage: Chat,
    Panel: ChatPanel,
    keys: chatKeys,
    exports: [{ title: "Replay of this chat (HTML)", line: "export chat" }, SCRIPT],
  },
  probe: {
    title: "Probe",
    question: "What causes this answer?",
    Bar: ProbeBar,
    liveOnly: true,
    Stage: Probe,
    Panel: ProbePanel,
    keys: probeKeys,
    exports: [
      { title: "Figure (PNG)", line: "export figure" },
      { title: "Figure (SVG)", line: "export figure svg" },
      { title: "Table (CSV)", line: "export table" },
      { title: "Whole result (safetensors)", line: "export result" },
      SCRIPT,
    ],
  },
  prune: {
    title: "Prune",
    question: "Which layers can go, and what breaks?",
    Bar: PruneBar,
    liveOnly: true,
    Stage: Prune,
    Panel: PrunePanel,
    keys: pruneKeys,
    exports: [
      { title: "Pruned model…", line: "prune drawer open" },
      { title: "Plan (JSON)", line: "prune download plan" },
      { title: "Python script of this plan", line: "prune download python" },
    ],
  },
};
