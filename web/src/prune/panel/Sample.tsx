/** How much of the corpus is read, and deleting it if it was uploaded. */

import type { ReactNode } from "react";

import { quote } from "../../charts/text";
import type { Corpus } from "../state/types";
import { NumberField } from "../../shell/widgets/controls";
import { useSelect } from "../../shell/widgets/useFields";
import { Do, lastActor } from "../input";

export function Sample({ corpus: { source, window, windows, healWindows } }: { corpus: Corpus }): ReactNode {
  const uploaded = useSelect(({ corpora }) => corpora.find((entry) => entry.source === source)?.kind === "upload");
  const fields = [
    ["tokens in a window", window, "--window"],
    ["windows measured", windows, "--windows"],
    ["windows to heal", healWindows, "--heal_windows"],
  ] as const;
  return (
    <section aria-label="How much text">
      <header>
        <h2>How much text</h2>
        {uploaded && <Do line={`prune forget ${quote(source)}`}>Delete this upload</Do>}
      </header>
      <div className="row sample">
        {fields.map(([label, value, flag]) => (
          <NumberField
            key={label}
            label={label}
            value={value}
            step={1}
            command={(typed) => `prune corpus ${flag} ${typed}`}
            actor={lastActor}
          />
        ))}
      </div>
    </section>
  );
}
