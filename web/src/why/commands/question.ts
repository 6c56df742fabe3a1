/** Reading `why [TOKEN] [--against RIVAL] [--at N]`. */

import type { AskWhy, RecordingInfo } from "../../api/messages.generated";
import { offering, Refusal } from "../../api/source";
import { columnAt, columnsOf, isWithheld, playheadOf, requireChat } from "../../chat/state/select";
import { requireRun } from "../../explore/state/editing";
import { type Arguments, indexIn, requireLoaded, wholeIn } from "../../shell/commands/arguments";
import type { Word } from "../../shell/commands/parser";
import { restore } from "../../shell/state/recordings";
import { source } from "../../shell/state/sources";
import { getState } from "../../shell/state/store";
import type { Question } from "../state/asking";
import { askedInView, editsOf } from "../state/select";
import { runNumbered } from "../../explore/state/runs";
import { answersInPlace, embeds } from "../../shell/state/traits";

interface Subject extends Pick<Question, "origin" | "edits"> {
  info: RecordingInfo;
  focus: number;
}

/** A replay of a chat has the words of every reply, and the recording of one. */
function replyInReplay(recording: string): RecordingInfo {
  const { info } = requireLoaded();
  const columns = columnsOf(getState());
  const n_positions = (columns.at(-1)?.position ?? 0) + 1;
  const prompt_length = (columns.find(({ said }) => said !== null)?.position ?? n_positions) + 1;
  const tokens = Array.from({ length: n_positions + 1 }, (_, at) => columnAt(columns, at)?.token ?? "");
  return info.id === recording ? info : { ...info, id: recording, n_positions, prompt_length, tokens, token_ids: [] };
}

async function subjectInView(): Promise<Subject> {
  const state = getState();
  if (state.workspace !== "chat") {
    const [{ info }, run] = [requireLoaded(), requireRun()];
    return { info, focus: state.position, origin: run.origin, edits: editsOf(run) };
  }
  const { reply } = requireChat(state);
  const { recording } = reply;
  if (isWithheld(state, reply))
    throw offering("That reply is held back until it has played to its end.", "Show it now", "hold off");
  const own = { focus: playheadOf(state), origin: recording };
  if (state.connection === "replay") return { ...own, info: replyInReplay(recording), edits: [] };
  await restore(recording);
  const { info } = (await source().view({ view: "heat", recording })).header;
  if (!info) throw new Refusal("The server didn't describe that reply. Try again.");
  return { ...own, info, edits: info.described_edits.map(({ text }) => text) };
}

/** A bare word follows a space, as words do, unless the text ends in one. One in quotes stands as it is. */
function answerIn({ text, quoted }: Word, { model, tokens }: RecordingInfo, position: number): string | number[] {
  if (!embeds(model) && /^#\d+(,\d+)*$/.test(text)) {
    const ids = text.slice(1).split(",");
    return ids.map((each) => indexIn(each, model.traits.gives_words ? "token id" : "class", model.vocab_size));
  }
  if (!text) throw new Refusal("An answer needs some text.");
  const before = tokens[model.traits.generates ? position : position - 1];
  return quoted || !model.traits.gives_words || /\s$/.test(before ?? "") ? text : ` ${text}`;
}

/** "7" is the token at position 7, and "7-9" is three of them. What was generated is the server's own default. */
function tokensIn(span: string, info: RecordingInfo): Pick<AskWhy, "position" | "target"> {
  if (embeds(info.model)) throw new Refusal("An embedding is of the whole input. Put the text to compare in quotes.");
  if (info.model.traits.pooled)
    throw new Refusal("A classifier predicts no tokens. Give a class by its name, or by its number as #285.");
  if (answersInPlace(info.model)) return { position: indexIn(span, "token", info.n_positions) };
  const [from = "", to = from] = span.split(/[-–]/);
  if (from === "0") throw new Refusal("Nothing comes before token 0, so the model didn't predict it.");
  const last = info.tokens.length - 1;
  if (!last) throw new Refusal("This run has one token, which the model didn't predict. `why` asks about the next.");
  const first = wholeIn(from, "A token's position", 1, last);
  const stop = wholeIn(to, "The last token's position", first, last) + 1;
  if (stop === first + 1 && first >= info.prompt_length) return { position: first - 1 };
  if (!info.token_ids.length) throw new Refusal("This replay holds no why of those tokens. `why list` shows its own.");
  return { position: first - 1, target: info.token_ids.slice(first, stop) };
}

async function recordingOfRun(text: string): Promise<string> {
  const { shown } = runNumbered(text);
  await restore(shown);
  return shown;
}

export async function questionIn(args: Arguments): Promise<Question> {
  const [word, at, against] = [args.peek(), args.flag("at"), args.flag("against")];
  const typed = word && { text: args.text("a token"), quoted: word.quoted };
  args.end();
  const { info, focus, origin, edits } = await subjectInView();
  const span = typed && !typed.quoted && /^\d+([-–]\d+)?$/.test(typed.text) ? typed.text : null;
  if (span && at !== undefined)
    throw args.mistake(`${span} is a position already. To ask about the number as text, put it in quotes.`);
  const given = at === undefined ? (info.model.traits.pooled ? 0 : focus) : indexIn(at, "token", info.n_positions);
  const own = span ? tokensIn(span, info) : { position: given, target: typed ? answerIn(typed, info, given) : null };
  const position = own.position ?? given;
  const rival = against === undefined ? null : { text: against, quoted: !/^[\p{L}\p{N}]/u.test(against) };
  // A user who has turned to features or heads goes on with them.
  const { nodes, dictionaries } = askedInView(getState())?.ask ?? {};
  const ask = { recording: info.id, nodes, dictionaries, ...own, against: rival && answerIn(rival, info, position) };
  const like = args.flag("like");
  return { ask: like === undefined ? ask : { ...ask, like: await recordingOfRun(like) }, origin, edits };
}
