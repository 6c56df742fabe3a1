/** Choosing what to index: a layer's neurons, or one of the dictionaries in the server's folders. */

import { type ReactNode, useState } from "react";

import { bytes, mlpUnit, printable } from "../charts/text";
import { useFields } from "../shell/widgets/useFields";
import { Builder } from "./Builder";
import { useAnswer } from "./hooks";
import { TOWER } from "../explore/state/editing";

/** A choice is a layer's number, or this and a dictionary's name. Alone, it asks for a path. */
const DICTIONARY = "dictionary:";

export function NewIndex(): ReactNode {
  const { status, view } = useFields("status", "view");
  const found = useAnswer("dictionaries").value?.filter(({ is_set }) => !is_set);
  const layers = (status?.model?.layers ?? []).flatMap((layer, at) =>
    layer.no_neurons || mlpUnit(layer) !== "neuron" ? [] : [String(at)],
  );
  const [chosen, setChosen] = useState(String(view.layer));
  const [path, setPath] = useState("");
  const towers = (status?.model?.tower ?? []).flatMap((layer, at) => (layer.no_neurons ? [] : [TOWER + at]));
  const choices = [...layers, ...towers, ...(found ?? []).map(({ name }) => DICTIONARY + name), DICTIONARY];
  const units = choices.includes(chosen) ? chosen : (choices[0] ?? DICTIONARY);
  const dictionary = units.slice(DICTIONARY.length) || path.trim();
  return (
    <div className="new-index">
      <h2>Build an index</h2>
      <p className="faint">
        One pass over a text or some images finds what each neuron of a layer, or each feature of a sparse autoencoder
        or transcoder, responds to. Building an index again on the same corpus extends it.
      </p>
      <select aria-label="What to index" value={units} onChange={({ target }) => setChosen(target.value)}>
        <optgroup label={found?.length === 0 ? "No dictionary was found in the server's folders" : "Dictionaries"}>
          {found?.map(({ name, size_bytes }) => (
            <option key={name} value={DICTIONARY + name}>
              {`The features of ${printable(name)} · ${bytes(size_bytes)}`}
            </option>
          ))}
          <option value={DICTIONARY}>A dictionary by its path…</option>
        </optgroup>
        <optgroup label="Layers" hidden={!layers.length}>
          {layers.map((layer) => (
            <option key={layer} value={layer}>{`The neurons of layer ${layer}`}</option>
          ))}
        </optgroup>
        <optgroup label="Vision tower" hidden={!towers.length}>
          {towers.map((layer) => (
            <option key={layer} value={layer}>{`The neurons of the tower's layer ${layer.slice(TOWER.length)}`}</option>
          ))}
        </optgroup>
      </select>
      {units === DICTIONARY && (
        <input
          aria-label="Dictionary"
          placeholder="Its file or folder in the server's folders, such as layer6.sae"
          value={path}
          onChange={({ target }) => setPath(target.value)}
        />
      )}
      <Builder
        target={
          units.startsWith(DICTIONARY)
            ? { dictionary }
            : { layer: Number(units.replace(TOWER, "")), tower: units.startsWith(TOWER) }
        }
      />
    </div>
  );
}
