/** Commands for the model and the connection. */

import { number, plural } from "../../charts/text";
import { asNamedBy, parseAddress } from "../../api/address";
import { rest } from "../../api/live";
import type { ModelInfo, UploadedImage } from "../../api/messages.generated";
import { hasCode, Refusal } from "../../api/source";
import { knownToken } from "../../api/tokens";
import { openReplayAt, openServer, ready, refreshStatus } from "../state/opening";
import { storage } from "../state/saved";
import { NO_MODEL, requireModel, server, serverWithModel } from "../state/sources";
import { getState, setState } from "../state/store";
import { atFirst, requireLoaded } from "./arguments";
import type { Command } from "./registry";

const group = "Model";
export const lastAddress = storage("sessionStorage", "address");

function requireImageModel(): void {
  const model = requireModel();
  if (model.task === "text")
    throw new Refusal(`${model.id} reads text only. For images, try \`load smolvlm\` or \`load vit\`.`);
}

export async function attachImage(file: Blob, name: string): Promise<string> {
  requireImageModel();
  const image = await server().json<UploadedImage>("PUT", "images", file);
  setState({ attached: { ...image, name } });
  return `Attached ${name}, ${image.width}×${image.height}. It goes with each prompt until \`attach off\`.`;
}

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
      if (connection === "open" && !status?.model) throw new Refusal(NO_MODEL);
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
    name: "check",
    group,
    usage: "check",
    summary: "Prove that every site of the model means what its name says.",
    async run(args) {
      args.end();
      await serverWithModel().json("POST", "models/check");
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
  {
    name: "attach",
    group,
    usage: "attach [<data URL>|off]",
    summary: "Choose an image for the next prompts, or drop one on the page. A script gives a data: URL.",
    complete: atFirst(["off"]),
    async run(args) {
      const word = args.left ? args.next("an image") : null;
      args.end();
      if (word === "off") return (setState({ attached: null }), "");
      requireImageModel();
      if (word === null) return (document.querySelector<HTMLElement>("#file-picker")?.click(), "");
      if (!word.startsWith("data:"))
        throw new Refusal("A page can't open a path. Type `attach` alone to choose a file, or drop one on the page.");
      return attachImage(await (await fetch(word)).blob(), "image.png");
    },
  },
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
