/** Commands for the model and the connection. */

import { plural } from "../picture/text";
import { parseAddress } from "../source/address";
import { rest } from "../source/live";
import type { ModelInfo } from "../source/messages.generated";
import { hasCode, Refusal } from "../source/source";
import { openReplayAt, openServer, ready, refreshStatus } from "../state/opening";
import { storage } from "../state/saved";
import { server } from "../state/sources";
import { getState } from "../state/store";
import { requireLoaded } from "./arguments";
import type { Command } from "./registry";

const group = "Model";
export const lastAddress = storage("sessionStorage", "address");

function describe(model: ModelInfo): string[] {
  const size =
    model.n_parameters >= 1e9
      ? `${(model.n_parameters / 1e9).toFixed(1)}B`
      : `${Number((model.n_parameters / 1e6).toPrecision(3))}M`;
  return [
    `${model.id} (${model.family}, ${size} parameters, ${model.dtype})`,
    `${plural(model.n_layers, "layer")}, ${plural(model.n_heads, "head")}, d_model ${model.d_model}, d_mlp ${model.d_mlp}`,
    `Vocabulary ${model.vocab_size}, context ${model.context_length ?? "unlimited"}`,
  ];
}

export const modelCommands: Command[] = [
  {
    name: "load",
    group,
    usage: "load <model>",
    summary: "Load a model by its hub id, short name or folder.",
    complete: (typed, { models }) =>
      typed.length ? [] : models.flatMap(({ id, alias }) => (alias ? [alias, id] : [id])),
    async run(args) {
      const name = args.next("a model's name");
      args.end();
      await server().json("POST", `models/${encodeURIComponent(name)}/load`);
      await refreshStatus();
      return `Loaded ${getState().status?.model?.id ?? name}.`;
    },
  },
  {
    name: "unload",
    group,
    usage: "unload",
    summary: "Free the model's memory. Its recordings stay viewable.",
    async run(args) {
      args.end();
      await server().json("POST", "models/unload");
      await refreshStatus();
      return "Unloaded. Recordings stay viewable; `load` a model to run more.";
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
      if (connection === "open" && !status?.model)
        throw new Refusal("No model is loaded. Load one first, for example with `load gpt2`.");
      const lines = describe(status?.model ?? requireLoaded().info.model);
      if (status?.device) lines.push(`Device ${status.device}`);
      if (loaded)
        lines.push(
          `Recording ${loaded.info.id}: ${plural(loaded.info.tokens.length, "token")}, ${plural(loaded.info.n_frames, "frame")}`,
        );
      return [...lines, ...omitted].join("\n");
    },
  },
  {
    name: "connect",
    group,
    usage: "connect <url>",
    summary: "Use the server at an address, with its ?token=… if it has one.",
    immediate: true,
    async run(args) {
      const address = parseAddress(args.next("the server's address"));
      args.end();
      await rest(address, "GET", "status").catch((error: unknown) => {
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
