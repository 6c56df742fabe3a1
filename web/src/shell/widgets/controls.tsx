/** Controls that do nothing themselves: each dispatches a command, which the terminal echoes. */

import type { ReactNode, SyntheticEvent } from "react";

import { dispatch } from "../commands";
import type { Actor } from "../state/store";

export const click = (line: string): void => void dispatch(line, "click");

/** A form's handler that dispatches `line`, if there is one. */
export const submitting = (line: string | false) => (event: SyntheticEvent) => {
  event.preventDefault();
  if (line) click(line);
};

export interface ActionProps {
  line: string;
  children: ReactNode;
  pressed?: boolean;
  disabled?: boolean;
  /** Its key. */
  hint?: string;
  /** Its name, where it shows only a symbol. */
  label?: string;
  className?: string;
  /** In place of `click`. */
  perform?(line: string): void;
}

export function Action({
  line,
  children,
  pressed,
  disabled,
  hint,
  label,
  className,
  perform = click,
}: ActionProps): ReactNode {
  return (
    <button
      type="button"
      className={className}
      aria-pressed={pressed}
      aria-label={label}
      disabled={disabled}
      title={hint ? `${line}  (${hint})` : line}
      onClick={() => perform(line)}
    >
      {children}
    </button>
  );
}

/** Takes effect on Enter, on leaving it, and on its arrows; not at each keystroke. */
export function NumberField({
  label,
  value,
  step,
  command,
  actor = () => "click",
}: {
  label: string;
  value: number;
  step: number;
  command: (value: string) => string;
  actor?: () => Actor;
}): ReactNode {
  const attach = (input: HTMLInputElement | null) => {
    if (!input) return;
    if (document.activeElement !== input) input.value = String(value);
    input.onchange = () =>
      void dispatch(command(input.value), actor()).then(({ ok }) => {
        if (!ok) input.value = String(value);
      });
  };
  return (
    <label>
      {label}
      <input ref={attach} type="number" min={0} step={step} />
    </label>
  );
}
