/** The pair in the form as the model will read it, with what is wrong with it. */

import type { ReactNode } from "react";

import { columnsOf } from "./results/alignment";
import { plural, visible } from "../charts/text";
import type { AlignedPair } from "../api/messages.generated";
import { pairIndex, pairsOf } from "./state/select";
import { Action } from "../shell/widgets/controls";
import { useFields } from "../shell/widgets/useFields";

const MEANINGS = { same: "", differs: ": differs", unmatched: ": has no match, so it is never patched" };

function Columns({ pair }: { pair: AlignedPair }): ReactNode {
  const columns = columnsOf(pair);
  const sides = pair.corrupt.length ? (["clean", "corrupt"] as const) : (["clean"] as const);
  return (
    <div className="aligned mono" role="group" aria-label="Tokens">
      {columns.map((column, index) => (
        <div key={index} className={`${column.mark}${column.span ? " span" : ""}`}>
          {column.span && column.span !== columns[index - 1]?.span && <small>{column.span}</small>}
          {sides.map((side) => (
            <span
              key={side}
              title={
                column[side].length ? `${side} token ${column[side].join(", ")}${MEANINGS[column.mark]}` : undefined
              }
            >
              {column[side].map((at) => (
                <bdi key={at}>{visible(pair[side][at])}</bdi>
              ))}
            </span>
          ))}
        </div>
      ))}
      {pair.answer.length > 0 && (
        <div className="answer">
          {[pair.answer, ...(pair.wrong.length ? [pair.wrong] : [])].map((tokens, row) => (
            <span key={row} title={plural(tokens.length, "token")}>
              <i className="faint">{row ? "not " : "→ "}</i>
              {tokens.map((token, at) => (
                <bdi key={at}>{visible(token)}</bdi>
              ))}
            </span>
          ))}
        </div>
      )}
    </div>
  );
}

export function AlignedTokens(): ReactNode {
  const state = useFields("aligned", "probe", "status");
  const { aligned } = state;
  const [index, current] = [pairIndex(state), aligned?.pairs === pairsOf(state)];
  const pair = aligned?.rows[index];
  const faulty =
    aligned?.rows.flatMap((row, at) => (at !== index && (row.problem || row.notices.length) ? [at] : [])) ?? [];
  const unspaced = (current && aligned?.rows.filter((row) => row.spaced).length) || 0;
  const problem = aligned?.problem ?? pair?.problem;
  return (
    <div className="tokenised" aria-busy={!current}>
      {pair && <Columns pair={pair} />}
      {problem && (
        <pre className="problem" role="alert">
          {problem}
        </pre>
      )}
      {unspaced > 0 && (
        <p>
          <Action line="pairs space">Add the missing spaces in {plural(unspaced, "pair")}</Action>
        </p>
      )}
      {pair?.notices.map((notice) => (
        <p key={notice} className="caution">
          {notice}
        </p>
      ))}
      {faulty.length > 0 && current && (
        <p className="caution">
          {plural(faulty.length, "other pair")} with a problem or a warning:{" "}
          {faulty.slice(0, 12).map((at) => (
            <Action key={at} line={`pairs show ${at}`} className="small">
              {at}
            </Action>
          ))}
        </p>
      )}
    </div>
  );
}
