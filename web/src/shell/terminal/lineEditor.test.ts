import { expect, test } from "vitest";

import { LineEditor } from "./lineEditor";

function typed(data: string, history: string[] = []) {
  const events: string[] = [];
  const editor = new LineEditor(history, {
    submit: (line) => events.push(line),
    interrupt: () => events.push("interrupt"),
    complete: (line) => ["play", "palette", "pause"].filter((word) => word.startsWith(line)),
    list: (choices) => events.push(choices.join()),
  });
  editor.feed(data);
  return [...events, editor.line];
}

test.each([
  ["editing in the middle keeps characters whole", "a🧪c\x1b[D\x7fb\r", ["abc", ""]],
  ["completion finishes a word, or lists the choices", "pa\tl\t", ["palette,pause", "palette "]],
  ["history comes back to the draft", "one\rtw\x1b[A\x1b[Bo", ["one", "two"]],
  ["Ctrl+C drops the line", "run\x03", ["interrupt", ""]],
  [
    "a pasted line break ends a command, except inside quotes",
    '\x1b[200~info\rrun "a\rb"\x1b[201~',
    ["info", String.raw`run "a\nb"`],
  ],
  ["unknown keys type nothing", "\x1b[15~\x1bOP\x00", [""]],
])("%s", (_, data, expected) => expect(typed(data)).toEqual(expected));
