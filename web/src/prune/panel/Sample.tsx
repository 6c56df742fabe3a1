/** How much of the corpus is read, and deleting it if it was uploaded. */

import type { ReactNode } from "react";

import { quote } from "../../charts/text";
import type { Corpus } from "../state/types";
import { givesWords } from "../../shell/state/traits";
import { Action, NumberField } from "../../shell/widgets/controls";
import { useSelect } from "../../shell/widgets/useFields";
import { lastActor, perform } from "../input";

export function Sample({ corpus: { source, name, window, windows, healWindows } }: { corpus: Corpus }): ReactNode {
  const uploaded = useSelect(({ corpora }) => corpora.find((entry) => entry.source === source)?.kind === "upload");
  const question = `Delete the server's copy of ${name}? To measure on it again, you will have to upload it again.`;
  const unit = useSelect(({ status }) => (givesWords(status?.model) ? "window" : "text"));
  const fields = [
    [`tokens in a ${unit}`, window, "--window"],
    [`${unit}s measured`, windows, "--windows"],
    [`${unit}s to heal`, healWindows, "--heal_windows"],
  ] as const;
  return (
    <section aria-label="How much text">
      <header>
        <h2>How much text</h2>
        {uploaded && (
          <Action line={`prune forget ${quote(source)}`} perform={(line) => confirm(question) && perform(line)}>
            Delete this upload
          </Action>
        )}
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
