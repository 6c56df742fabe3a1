/** Which words of a reply another one lacks, by their longest common subsequence. */

export interface Piece {
  text: string;
  differs: boolean;
}

/** Past this many cells the table would stall the page, so all after the common start counts as different. */
const MOST_CELLS = 4e6;

const wordsOf = (text: string): string[] => text.match(/\s*(?:\p{sc=Han}|[\p{L}\p{N}\p{M}]+|\S)|\s+/gu) ?? [];

export function differences(text: string, other: string): Piece[] {
  const [ours, theirs] = [wordsOf(text), wordsOf(other)];
  const width = theirs.length + 1;
  if (ours.length * width > MOST_CELLS) {
    const parting = ours.findIndex((word, index) => word !== theirs[index]);
    return ours.map((word, index) => ({ text: word, differs: parting >= 0 && index >= parting }));
  }
  const common = new Uint16Array((ours.length + 1) * width);
  const at = (i: number, j: number) => common[i * width + j] ?? 0;
  for (let i = ours.length - 1; i >= 0; i--)
    for (let j = theirs.length - 1; j >= 0; j--)
      common[i * width + j] = ours[i] === theirs[j] ? at(i + 1, j + 1) + 1 : Math.max(at(i + 1, j), at(i, j + 1));
  let j = 0;
  return ours.map((word, i) => {
    while (j < theirs.length && word !== theirs[j] && at(i, j + 1) > at(i + 1, j)) j++;
    const differs = word !== theirs[j];
    if (!differs) j++;
    return { text: word, differs };
  });
}

/** The same marks on other cuts of the same text, such as its tokens. */
export function recut(pieces: Piece[], cuts: string[]): Piece[] {
  const marks = pieces.flatMap(({ text, differs }) => new Array<boolean>(text.length).fill(differs));
  let offset = 0;
  return cuts.map((text) => ({ text, differs: marks.slice(offset, (offset += text.length)).includes(true) }));
}
