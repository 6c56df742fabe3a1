/** Commands whose argument the browser's own dialog asks for. */

import { quote } from "../../charts/text";
import { click } from "./controls";

export function ask(question: string, command: string, suggestion = ""): void {
  const answer = prompt(question, suggestion)?.trim();
  if (answer) click(`${command} ${quote(answer)}`);
}

export const askToConnect = (): void =>
  ask("The address that `rikugan serve` printed:", "connect", "http://127.0.0.1:8080/?token=");
