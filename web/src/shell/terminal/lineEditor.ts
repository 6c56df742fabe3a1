/** The terminal's input line, with history and completion. It knows keys and text, and nothing of xterm. */

export interface EditorEvents {
  submit(line: string): void;
  /** Ctrl+C */
  interrupt(): void;
  complete(line: string): string[];
  list(choices: string[]): void;
}

const MOST_HISTORY = 200;
// eslint-disable-next-line no-control-regex
const KEY = /\x1b\[200~[^]*?\x1b\[201~|\x1b[[O][\d;]*[A-Za-z~]|\x1b.?|[^]/gu;

export class LineEditor {
  chars: string[] = [];
  cursor = 0;
  private recalled: number | null = null;
  private draft = "";

  constructor(
    readonly history: string[],
    private readonly events: EditorEvents,
  ) {}

  get line(): string {
    return this.chars.join("");
  }

  /** Whatever the terminal sends: a key, an escape sequence, or a paste. */
  feed(data: string): void {
    for (const [key] of data.matchAll(KEY)) {
      const action = this.keys[key.replace("\x1bO", "\x1b[")];
      if (action) action();
      else if (key.startsWith("\x1b[200~")) this.paste(key.slice(6, -6));
      else if (key >= " ") this.insert(key);
    }
  }

  private readonly keys: Record<string, (() => void) | undefined> = {
    "\r": () => this.submit(),
    "\t": () => this.complete(),
    "\x7f": () => this.erase(this.cursor - 1, this.cursor),
    "\b": () => this.erase(this.cursor - 1, this.cursor),
    "\x1b[3~": () => this.erase(this.cursor, this.cursor + 1),
    "\x15": () => this.erase(0, this.cursor),
    "\x0b": () => this.erase(this.cursor, this.chars.length),
    "\x17": () => this.erase([...this.before().replace(/\S*\s*$/, "")].length, this.cursor),
    "\x03": () => (this.set(""), this.events.interrupt()),
    "\x1b[D": () => (this.cursor = Math.max(0, this.cursor - 1)),
    "\x1b[C": () => (this.cursor = Math.min(this.chars.length, this.cursor + 1)),
    "\x1b[H": () => (this.cursor = 0),
    "\x01": () => (this.cursor = 0),
    "\x1b[F": () => (this.cursor = this.chars.length),
    "\x05": () => (this.cursor = this.chars.length),
    "\x1b[A": () => this.recall(-1),
    "\x1b[B": () => this.recall(1),
  };

  private before(): string {
    return this.chars.slice(0, this.cursor).join("");
  }

  private set(line: string): void {
    this.chars = [...line];
    this.cursor = this.chars.length;
  }

  private insert(text: string): void {
    const added = [...text];
    this.chars = [...this.chars.slice(0, this.cursor), ...added, ...this.chars.slice(this.cursor)];
    this.cursor += added.length;
  }

  /** A line break inside quotes belongs to the prompt; one outside ends a command. */
  private paste(text: string): void {
    for (const piece of text.split(/(\r\n|\r|\n|\t)/)) {
      const quoted = (this.before().replace(/\\./g, "").match(/"/g) ?? []).length % 2 === 1;
      if (piece === "\t") this.insert(quoted ? "\\t" : " ");
      else if (!/^[\r\n]/.test(piece))
        this.insert(piece.replace(/\p{Cc}/gu, (char) => `\\u${char.charCodeAt(0).toString(16).padStart(4, "0")}`));
      else if (quoted) this.insert("\\n");
      else this.submit();
    }
  }

  private erase(from: number, to: number): void {
    if (from < 0) return;
    this.chars.splice(from, to - from);
    this.cursor = from;
  }

  private submit(): void {
    const { line } = this;
    if (line.trim() && line !== this.history.at(-1)) this.history.push(line);
    this.history.splice(0, this.history.length - MOST_HISTORY);
    this.recalled = null;
    this.set("");
    this.events.submit(line);
  }

  private recall(by: number): void {
    if (this.recalled === null) this.draft = this.line;
    const index = (this.recalled ?? this.history.length) + by;
    if (index < 0 || index > this.history.length) return;
    this.recalled = index < this.history.length ? index : null;
    this.set(this.history[index] ?? this.draft);
  }

  private complete(): void {
    const [choices, typed] = [this.events.complete(this.before()), [...(/\S*$/.exec(this.before())?.[0] ?? "")].length];
    const common = choices.reduce((prefix, choice) => {
      while (!choice.startsWith(prefix)) prefix = prefix.slice(0, -1);
      return prefix;
    }, choices[0] ?? "");
    if (choices.length === 1 || common.length > typed) {
      this.erase(this.cursor - typed, this.cursor);
      this.insert(choices.length === 1 ? `${common} ` : common);
    } else if (choices.length) this.events.list(choices);
  }
}
