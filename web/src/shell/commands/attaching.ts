/** Choosing the images that go with the next prompts. */

import { Refusal } from "../../api/source";
import { plural } from "../../charts/text";
import { imagesInSteps, MOST_IMAGES } from "../state/images";
import { requireModel, server } from "../state/sources";
import { getState, setState } from "../state/store";
import { atFirst } from "./arguments";
import type { Command } from "./registry";

/** Whether the files that are being chosen join those that are attached. */
let pickingMore = false;

function requireRoom(count: number): void {
  const { id, traits } = requireModel();
  if (!traits.reads_images)
    throw new Refusal(`${id} reads text only. For images, choose a model such as smolvlm or vit.`);
  if (count > 1 && !traits.reads_text)
    throw new Refusal(`${id} reads one image at a time. Attach one, and run each in turn.`);
  if (count > MOST_IMAGES) throw new Refusal(`A prompt takes at most ${MOST_IMAGES} images.`);
}

/** A script knows an image by its file's name, so two images never share one. */
function freeName(id: string, name: string, others: { id: string; name?: string }[]): string {
  const numbered = (count: number) => (count > 1 ? name.replace(/(\.[^.]*)?$/, `-${count}$1`) : name);
  let count = 1;
  while (others.some((other) => other.id !== id && other.name === numbered(count))) count++;
  return numbered(count);
}

export async function attachImages(files: File[], adding = false): Promise<string> {
  requireRoom(files.length + (adding ? getState().attached.length : 0));
  const uploads = await Promise.all(files.map((body) => server().json("PUT /images", { body })));
  const attached = adding ? [...getState().attached] : [];
  const told = uploads.map((image, at) => {
    const name = freeName(image.id, files[at]?.name ?? "", [...attached, ...imagesInSteps(getState())]);
    attached.push({ ...image, name });
    return `${name}, ${image.width}×${image.height}`;
  });
  setState({ attached });
  const they = attached.length > 1 ? `These ${plural(attached.length, "image")} go` : "It goes";
  const chat = requireModel().traits.generates ? ", or with one message of a chat" : "";
  return `Attached ${told.join("; ")}. ${they} with each prompt until \`attach off\`${chat}.`;
}

export function attachPicked(files: File[]): Promise<string> {
  const adding = pickingMore;
  pickingMore = false;
  return attachImages(files, adding);
}

export const attachCommand: Command = {
  name: "attach",
  group: "Model",
  usage: "attach [<data URL>…] [--add] | attach off [<N>]",
  summary:
    "Choose images for the next prompts, or drop them on the page; with --add they join those attached. `attach off` removes all, or the one numbered N, from 0. A script gives data: URLs.",
  flags: { add: "switch" },
  complete: atFirst(["off"]),
  async run(args) {
    const [{ attached }, adding] = [getState(), args.flag("add") !== undefined];
    if (args.peek()?.text === "off") {
      args.next("off");
      if (args.left && !attached.length) throw new Refusal("No image is attached.");
      const kept = args.left ? attached.toSpliced(args.index("image", attached.length), 1) : [];
      args.end();
      return (setState({ attached: kept }), "");
    }
    const words = Array.from({ length: args.left }, () => args.next("an image"));
    requireRoom(1 + (adding ? attached.length : 0));
    if (!words.length) {
      pickingMore = adding;
      return (document.querySelector<HTMLElement>("#image-picker")?.click(), "");
    }
    if (!words.every((word) => word.startsWith("data:")))
      throw new Refusal("A page can't open a path. Type `attach` alone to choose a file, or drop one on the page.");
    const read = async (word: string) => new File([await (await fetch(word)).blob()], "image.png");
    return attachImages(await Promise.all(words.map(read)), adding);
  },
};
