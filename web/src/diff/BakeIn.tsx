/** For Explore, Why and Chat: from the edits on show to a repair. */

import type { ReactNode } from "react";

import { click } from "../shell/widgets/controls";
import { useFields } from "../shell/widgets/useFields";

export function BakeIn({ className }: { className?: string }): ReactNode {
  const { connection, status, busy } = useFields("connection", "status", "busy");
  if (connection !== "open" || !status?.model?.traits.causal) return null;
  return (
    <button
      type="button"
      className={className}
      title="diff bake: fold these edits into a copy of the weights, at every token, and measure what else that moves"
      disabled={busy !== null}
      onClick={() => click("diff bake")}
    >
      Bake in
    </button>
  );
}
