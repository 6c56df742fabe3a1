/** The attached images, and how requests name them. */

import type { Attachment } from "../../api/messages.generated";
import type { State } from "./store";

/** As a request's `image`. */
export type Attachments = Attachment | Attachment[] | null | undefined;

/** As many as one prompt takes. */
export const MOST_IMAGES = 64;

export const imagesIn = (given: Attachments): Attachment[] => (given ? [given].flat() : []);

export const namesOf = (given: Attachments): string =>
  imagesIn(given)
    .map(({ name }) => name)
    .join(", ");

const idsOf = (given: Attachments): string => String(imagesIn(given).map(({ id }) => id));

export const sameImages = (a: Attachments, b: Attachments): boolean => idsOf(a) === idsOf(b);

/** Those that the current model would read. One that reads no text takes a single image. */
export function imagesOf({ status, attached }: Pick<State, "status" | "attached">): State["attached"] {
  const { reads_images, reads_text } = status?.model?.traits ?? {};
  return !reads_images ? [] : reads_text ? attached : attached.slice(0, 1);
}

export function attachments(images: readonly Attachment[], tiles: boolean | null): Attachments {
  const named = images.map(({ id, name }) => ({ id, name, tiles }));
  return named.length > 1 ? named : (named[0] ?? null);
}

/** Every image that a logged job was given. */
export const imagesInSteps = ({ steps }: Pick<State, "steps">): Attachment[] =>
  steps.flatMap(({ job }) =>
    [job, ...("messages" in job ? job.messages : [])].flatMap((each) => ("image" in each ? imagesIn(each.image) : [])),
  );
