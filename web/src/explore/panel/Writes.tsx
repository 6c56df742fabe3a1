/** The words that a part writes, how they were read, and whether they are only noise. */

import type { ReactNode } from "react";

import type { PartReading } from "../../api/messages.generated";
import { number, printable } from "../../charts/text";

const SOURCES = {
  jacobian: "Read through the Jacobian lens",
  push: "Read by a push on an ordinary input",
  unembedding: "Read through the unembedding",
};

export function Writes({ reading }: { reading: PartReading }): ReactNode {
  const { words, source, noise, standout, threshold } = reading;
  if (!source) return <p className="faint">It writes nothing here.</p>;
  const test = standout && threshold ? ` Standout ${number(standout, 3)}; noise ends at ${number(threshold, 3)}.` : "";
  return (
    <>
      {noise ? (
        <p>Only noise: no word stands out more than for a random direction.</p>
      ) : (
        <p className="mono" data-reading="words">
          {words.map(printable).join(", ")}
        </p>
      )}
      <p className="faint small-print">
        {SOURCES[source]}.{test}
      </p>
    </>
  );
}
