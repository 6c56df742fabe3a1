/** What follows from what a model reads and gives. Nothing in the page asks for a task's name. */

import type { ModelInfo, RecordingInfo } from "../../api/messages.generated";

/** Whether no token attends to a later one. An image's tokens may see each other. */
export const looksOnlyBack = ({ traits }: ModelInfo): boolean => traits.causal && !traits.reads_images;

/** Not so an encoder, nor an encoder-decoder. */
export const continuesText = (model: ModelInfo | null | undefined): boolean =>
  Boolean(model?.traits.generates && !model.layers[0]?.role);

/** Not so a classifier, nor an embedding model. */
export const givesWords = (model: ModelInfo | null | undefined): boolean =>
  model?.traits.output === "next_token" || model?.traits.output === "token";

export const embeds = (model: ModelInfo | null | undefined): boolean => model?.traits.output === "embedding";

/** Whether its outputs are words or classes of the token in focus, and not of the next one or of the whole input. */
export const answersInPlace = ({ traits }: ModelInfo): boolean => !traits.generates && !traits.pooled;

/** Where the model answers for a token: there, or for a language model one earlier. */
export const answeredAt = (info: RecordingInfo | undefined, token: number): number =>
  info && answersInPlace(info.model) ? token : token - 1;

/** What its predictions are called. */
export const outputTitle = ({ traits }: ModelInfo): string =>
  ({ next_token: "Next token", token: "Word", token_class: "Class", class: "Class", embedding: "Embedding" })[
    traits.output
  ];
