/** Commands for the model and the connection. */

import { number, plural } from "../../charts/text";
import { asNamedBy, parseAddress } from "../../api/address";
import { newId } from "../../api/jobs";
import { rest } from "../../api/live";
import type { HeldEntry, ModelInfo } from "../../api/messages.generated";
import { hasCode, Refusal } from "../../api/source";
import { knownToken } from "../../api/tokens";
import { openReplayAt, openServer, ready, refreshStatus } from "../state/opening";
import { storage } from "../state/saved";
import { heldAs, heldName, noModel, server, serverWithModel } from "../state/sources";
import { getState, type State } from "../state/store";
import { requireLoaded } from "./arguments";
import { attachCommand } from "./attaching";
import type { Command } from "./registry";
import { embeds } from "../state/traits";

const group = "Model";
export const lastAddress = storage("sessionStorage", "address");

function describe(model: ModelInfo): string[] {
  const size =
    model.n_parameters >= 1e9
      ? `${(model.n_parameters / 1e9).toFixed(1)}B`
      : `${Number((model.n_parameters / 1e6).toPrecision(3))}M`;
  const outputs = model.traits.gives_words ? "Vocabulary" : embeds(model) ? "Embedding of" : "Classes";
  return [
    `${model.id} (${model.family}, ${size} parameters, ${model.dtype})`,
    `${plural(model.n_layers, "layer")}, ${plural(model.n_heads, "head")}, d_model ${model.d_model}, d_mlp ${model.d_mlp}`,
    `${outputs} ${model.vocab_size}, context ${model.context_length ?? "unlimited"}`,
  ];
}

/** By its handle, its id, its short name or the end of its folder's path. */
export function heldCalled(name: string): HeldEntry | undefined {
  const state = getState();
  const [given = name, revision] = heldAs(state, name) ? [name] : name.split("@");
  const id = state.models.find(({ alias }) => alias === given)?.id ?? given;
  const isAsked = ({ handle, revision_name, model }: HeldEntry) =>
    handle === name ||
    (revision ? [revision_name, model.revision].includes(revision) : (revision_name ?? "main") === "main");
  const among = { status: state.status && { ...state.status, held: state.status.held.filter(isAsked) } };
  const ending = among.status?.held.findLast(({ model }) => model.id.endsWith(`/${id}`));
  return heldAs(among, id) ?? heldAs(among, ending?.model.id);
}

function titleOf({ model, revision_name, base, labels }: HeldEntry): string {
  const classes = labels ? `, with ${plural(labels.length, "label")}` : "";
  return `${model.id}${revision_name ? `@${revision_name}` : ""}${classes}${base ? `, an adapter on ${base.replace(/@[0-9a-f]{40}$/, "")}` : ""}`;
}

const heldNames = ({ status }: State): string[] => status?.held.map((each) => heldName(status.held, each)) ?? [];

/** A line about the held models other than the current one, if there are any. */
function alsoHeld({ status }: State): string[] {
  const others = status?.held.filter(({ handle }) => handle !== status.model?.fingerprint) ?? [];
  const named = others.map((each) => `${titleOf(each)} (handle ${each.handle})`);
  return others.length ? [`Also loaded: ${named.join(", ")}.`] : [];
}

export const modelCommands: Command[] = [
  {
    name: "load",
    group,
    usage: "load <model>[@<revision>] [--keep] [--base <model>] [--like <handle>] [--zero_shot <labels>]",
    summary:
      "Load a model or a PEFT adapter by its hub id, short name or folder, in place of the current one; with --keep, beside it. If it is held beside the current one already, switch to it. --base names an adapter's base model. --like repeats the revision, base and precision of an earlier load. --zero_shot makes CLIP or SigLIP a classifier of labels with commas between them.",
    flags: { keep: "switch", base: "value", like: "value", zero_shot: "value" },
    complete(typed, state) {
      const listed = state.models.flatMap(({ id, alias }) => (alias ? [alias, id] : [id]));
      return typed.length ? [] : [...new Set([...listed, ...heldNames(state)])];
    },
    async run(args) {
      const [name, keep] = [args.next("a model's name"), args.flag("keep") !== undefined];
      args.end();
      const [base, like, labels] = [args.flag("base"), args.flag("like"), args.flag("zero_shot")];
      const job = { name, keep, base, like, zero_shot: labels === undefined ? null : [labels] };
      const held = (base ?? like ?? labels) === undefined ? heldCalled(name) : undefined;
      // The current model's own name reads it again, since its folder may have changed.
      const switching = held && (name === held.handle || held.handle !== getState().status?.model?.fingerprint);
      if (switching) await server().json("POST /models/{model_id}/use", { model_id: held.handle });
      else if ((await server().jobs.start({ type: "load", id: newId(), ...job })).state === "cancelled")
        throw new Refusal(`Loading ${name} was cancelled.`);
      await refreshStatus();
      const now = heldAs(getState(), getState().status?.model?.fingerprint);
      const done = `${switching ? "Switched to" : "Loaded"} ${now ? titleOf(now) : name}.`;
      return [done, ...alsoHeld(getState())].join("\n");
    },
  },
  {
    name: "unload",
    group,
    usage: "unload [<model>]",
    summary: "Cancel a model's jobs and free its memory: by default the current one's. Its work stays viewable.",
    complete: (typed, state) => (typed.length ? [] : heldNames(state)),
    async run(args) {
      const name = args.left ? args.next("a model's name") : null;
      args.end();
      if (!getState().status?.loading) serverWithModel();
      if (name) await server().json("POST /models/{model_id}/unload", { model_id: name });
      else await server().json("POST /models/unload");
      await refreshStatus();
      const current = getState().status?.model;
      return current
        ? `Unloaded. Its work stays viewable. New prompts go to ${current.id}.`
        : "Unloaded. Recordings stay viewable; `load` a model to run more.";
    },
  },
  {
    name: "info",
    group,
    usage: "info",
    summary: "Describe the model and the recording on show.",
    unlogged: true,
    run(args) {
      args.end();
      const { status, loaded, omitted, connection } = getState();
      if (connection === "open" && !status?.model) throw noModel();
      const lines = describe(status?.model ?? requireLoaded().info.model);
      const held = heldAs(getState(), status?.model?.fingerprint);
      if (held && titleOf(held) !== held.model.id) lines.push(`Loaded as ${titleOf(held)}`);
      if (status?.model)
        lines.push(`Device ${status.device}, handle ${status.model.fingerprint}`, ...alsoHeld(getState()));
      if (loaded)
        lines.push(
          `Recording ${loaded.info.id}: ${plural(loaded.info.tokens.length, "token")}, ${plural(loaded.info.n_frames, "frame")}` +
            (loaded.info.lean && getState().connection !== "replay" ? ", recorded lean" : ""),
        );
      return [...lines, ...omitted].join("\n");
    },
  },
  {
    name: "check",
    group,
    usage: "check",
    summary: "Prove that every site of the model means what its name says.",
    async run(args) {
      args.end();
      await serverWithModel().json("POST /models/check");
      await refreshStatus();
      const rows = getState().status?.check ?? [];
      const report = rows.map(
        ({ ok, name, error, detail }) =>
          `${ok ? "ok  " : "FAIL"} ${name}: ${[error === null ? "" : number(error, 2), detail].join(" ").trim()}`,
      );
      if (rows.some((row) => !row.ok))
        throw new Refusal([...report, "Don't trust this model's numbers. Try it in float32."].join("\n"));
      return [...report, `All ${rows.length} tests passed.`].join("\n");
    },
  },
  attachCommand,
  {
    name: "connect",
    group,
    usage: "connect <url>",
    summary: "Use the server at the address that it printed, with its ?token=…",
    immediate: true,
    async run(args) {
      const { base, token } = asNamedBy(location.origin, parseAddress(args.next("the server's address")));
      const address = { base, token: token ?? knownToken(base) };
      args.end();
      await rest(address, "GET /status").catch((error: unknown) => {
        if (!hasCode(error, "Disconnected") || address.base.startsWith(`${location.origin}/`)) throw error;
        throw new Refusal(
          `${address.base} doesn't answer this page. Check that it is running, with --allow-origin ${location.origin}`,
        );
      });
      lastAddress.write(address);
      openServer(address);
      await ready();
      if (getState().connection !== "open")
        throw new Refusal(`${address.base} answers, but its WebSocket doesn't. Is a proxy in the way?`);
      return `Connected to ${address.base}`;
    },
  },
  {
    name: "replay",
    group,
    usage: "replay <url>",
    summary: "Open a replay by its address. You can also drop one on the page.",
    immediate: true,
    complete: (typed, { replays }) => (typed.length ? [] : replays.map(({ url }) => url)),
    async run(args) {
      const url = args.next("the replay's address");
      args.end();
      await openReplayAt(url);
      return `Opened ${getState().sourceName}.`;
    },
  },
];
