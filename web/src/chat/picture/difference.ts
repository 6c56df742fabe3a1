/** Which words of a reply another one lacks. */

import { diffArrays } from "diff";

export interface Piece {
  text: string;
  differs: boolean;
}

/** With more edits than this the search would stall the page, so all after the common start counts as different. */
const MOST_EDITS = 1000;

const wordsOf = (text: string): string[] => text.match(/\s*(?:\p{sc=Han}|[\p{L}\p{N}\p{M}]+|\S)|\s+/gu) ?? [];

export function differences(text: string, other: string): Piece[] {
  const [ours, theirs] = [wordsOf(text), wordsOf(other)];
  const changes = diffArrays(ours, theirs, { maxEditLength: MOST_EDITS });
  if (changes)
    return changes.flatMap(({ added, removed, value }) =>
      added ? [] : value.map((word) => ({ text: word, differs: removed })),
    );
  const parting = ours.findIndex((word, index) => word !== theirs[index]);
  return ours.map((word, index) => ({ text: word, differs: parting >= 0 && index >= parting }));
}

/** The same marks on other cuts of the same text, such as its tokens. */
export function recut(pieces: Piece[], cuts: string[]): Piece[] {
  const marks = pieces.flatMap(({ text, differs }) => new Array<boolean>(text.length).fill(differs));
  let offset = 0;
  return cuts.map((text) => ({ text, differs: marks.slice(offset, (offset += text.length)).includes(true) }));
}
