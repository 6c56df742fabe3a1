/** The selected cell's exact numbers, and the cells that stand out. */

import { Fragment, type ReactNode } from "react";

import {
  cellAt,
  cellName,
  intervalText,
  isSink,
  labelsOf,
  markedValueText,
  topCells,
  valueText,
  verdicts,
  wordsAt,
} from "../results/cells";
import { extentOf } from "../results/grid";
import { partOfCell } from "../results/parts";
import { quantitiesOf } from "../results/quantities";
import { kindOf } from "../results/result";
import { type Sheet, sheetOf } from "../results/sheet";
import { range } from "../../charts/statistics";
import { number, visible } from "../../charts/text";
import type { Shown } from "../state/select";
import { Action } from "../../shell/widgets/controls";
import { cellWords } from "../lines";
import { SheetCurve } from "../pictures/SheetCurve";
import { Leads } from "./Leads";

interface Props {
  shown: Shown;
  sheet: Sheet;
}

const sheetsOf = ({ result, entry }: Shown): Sheet[] =>
  quantitiesOf(result).map((quantity) => sheetOf(result, quantity, entry.look.example));

function Selected({ shown, sheet, cell }: Props & { cell: number }): ReactNode {
  const { result, entry } = shown;
  const [name, words] = [cellName(sheet, cell), wordsAt(result, sheet, cell)];
  const readings = sheetsOf(shown).flatMap((each) => {
    const at = cellAt(each, entry.look.cell);
    const telling = at !== null && each.quantity.name !== "top" && (each === sheet || !Number.isNaN(each.values[at]));
    return telling ? [{ each, at }] : [];
  });
  const missing = result.facts.missing[labelsOf(sheet, cell).layer ?? ""];
  return (
    <section aria-label="Selected cell">
      <header>
        <h2 className="accent">{name}</h2>
        <Leads part={partOfCell(result, sheet, cell)} words={cellWords(shown, sheet, cell)} name={name} />
        <Action line="cell off" hint="Esc" label="Deselect" className="small">
          ✕
        </Action>
      </header>
      <dl className="figures-list">
        {readings.map(({ each, at }) => (
          <Fragment key={each.quantity.name}>
            <dt className="faint clip">{each.quantity.title}</dt>
            <dd className="mono">
              {valueText(each, at)} <span className="faint">{intervalText(each, at)}</span>
            </dd>
          </Fragment>
        ))}
        {words.map(({ word, score }, index) => (
          <Fragment key={index}>
            <dt className="mono clip">{visible(word)}</dt>
            <dd className="mono">{number(score)}</dd>
          </Fragment>
        ))}
      </dl>
      {verdicts(sheet, cell).map((verdict) => (
        <p key={verdict} className="faint">
          {verdict}
        </p>
      ))}
      {isSink(sheet, cell) && <p className="faint">An attention sink: it lights up whatever is asked.</p>}
      {missing && <p className="faint">{missing}</p>}
    </section>
  );
}

function Top({ shown, sheet, selected }: Props & { selected: number | null }): ReactNode {
  const cells = topCells(sheet);
  if (!cells.length) return null;
  return (
    <section aria-label="Top cells" className="ranked">
      <header>
        <h2>
          Largest{" "}
          <span className="faint">
            {sheet.quantity.title}
            {sheet.low && ", with 95% interval"}
          </span>
        </h2>
      </header>
      <ol>
        {cells.map((cell) => {
          const [name, words] = [cellName(sheet, cell), cellWords(shown, sheet, cell)];
          return (
            <li key={cell} className="row">
              <Action line={`cell ${words}`} pressed={cell === selected} className="link grow">
                <span className="grow clip">{name.replace("layer ", "L")}</span>
                <span>{markedValueText(sheet, cell, 3)}</span>
                {sheet.low && <span className="faint">{intervalText(sheet, cell, 2)}</span>}
              </Action>
              <Leads part={partOfCell(shown.result, sheet, cell)} words={words} name={name} small />
            </li>
          );
        })}
      </ol>
    </section>
  );
}

/** A lens's rank by depth at one token, or one layer's curve over strengths. */
function Slice({ shown, sheet, cell }: Props & { cell: number }): ReactNode {
  const [rows, columns] = extentOf(sheet);
  const lens = kindOf(shown.result) === "lens";
  const drawn =
    !lens || sheet.quantity.range === "rank"
      ? sheet
      : sheetsOf(shown).find(({ quantity }) => quantity.range === "rank");
  if (!drawn || sheet.form !== "grid" || (!lens && sheet.axes[1]?.name !== "strength")) return null;
  const cells = lens
    ? range(0, rows).map((row) => row * columns + (cell % columns))
    : range(0, columns).map((column) => cell - (cell % columns) + column);
  const labels = labelsOf(sheet, cell);
  const title = lens ? `By depth, at token ${labels.pos}` : `By strength, at layer ${labels.layer}`;
  return (
    <section aria-label={title}>
      <header>
        <h2>{title}</h2>
      </header>
      <SheetCurve shown={shown} sheet={drawn} cells={cells} along={lens ? 0 : 1} />
    </section>
  );
}

export function Cells({ shown, sheet }: Props): ReactNode {
  if (sheet.form === "number") return null;
  const [selected, lens] = [cellAt(sheet, shown.entry.look.cell), kindOf(shown.result) === "lens"];
  return (
    <>
      {selected !== null && <Selected shown={shown} sheet={sheet} cell={selected} />}
      <Slice
        shown={shown}
        sheet={sheet}
        cell={selected ?? (lens ? sheet.values.length - 1 : (topCells(sheet)[0] ?? 0))}
      />
      {!lens && <Top shown={shown} sheet={sheet} selected={selected} />}
    </>
  );
}
