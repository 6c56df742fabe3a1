/** The server's methods by group, each with the question that it answers, or why it can't. */

import type { ReactNode } from "react";

import { methodOf } from "./state/select";
import { click } from "../shell/widgets/controls";
import { useFields, useSelect } from "../shell/widgets/useFields";

export function Methods(): ReactNode {
  const { methods } = useFields("methods");
  const chosen = useSelect(methodOf);
  return (
    <div className="methods">
      {[...new Set(methods.map(({ group }) => group))].map((group) => (
        <div key={group} role="group" aria-label={group}>
          <h3 className="faint">{group}</h3>
          {methods
            .filter((method) => method.group === group)
            .map(({ id, title, question, unavailable }) => (
              <button
                key={id}
                type="button"
                title={`method ${id}`}
                aria-pressed={id === chosen?.id}
                disabled={unavailable !== null}
                onClick={() => click(`method ${id}`)}
              >
                {title}
                <span className="faint">{unavailable ? `Unavailable: ${unavailable}` : question}</span>
              </button>
            ))}
        </div>
      ))}
    </div>
  );
}
