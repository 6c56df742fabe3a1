/** Commands that move the playhead. */

import { visible } from "../../charts/text";
import { Refusal } from "../../api/source";
import { getState, setState } from "../state/store";
import { type Track, trackOf } from "../state/track";
import { type Arguments, indexIn, numberIn, wholeIn } from "./arguments";
import type { Command } from "./registry";
import { workspaceNamed, workspaces } from "../workspaces";

const common = {
  group: "Timeline",
  unlogged: true,
  // From a workspace that has no timeline, these turn to the first that has.
  workspace: () => [workspaceNamed(getState().workspace), ...workspaces()].find((each) => each.timeline)?.name ?? null,
};

export function requireTrack(): Track {
  const state = getState();
  const track = trackOf(state);
  if (track) return track;
  workspaceNamed(state.workspace).timeline?.refuse(state);
  throw new Refusal("The tokens aren't here. The stage says why.");
}

export function positionIn(text: string, { first, last }: Track): number {
  return first === 0
    ? indexIn(text, "token", last + 1)
    : wholeIn(text, "In this turn, a token's position", first, last);
}

const frameAt = ({ origin }: Track, position: number): number => Math.max(0, position - origin);

function moveTo(position: number, stay = false): string {
  const track = requireTrack();
  setState({ ...track.moveTo(position, stay), playing: false });
  const token = `${position} (${visible(track.tokenAt(position))})`;
  return track.frames > 1
    ? `Frame ${frameAt(track, position)} of ${track.frames - 1}: token ${token}`
    : `Token ${token}`;
}

const speedIn = (args: Arguments): number => numberIn(args.next("a speed").replace(/[x×]$/, ""), "The speed", 0.05, 20);

export const timelineCommands: Command[] = [
  {
    ...common,
    name: "play",
    usage: "play [speed]",
    summary: "Play token by token, at 5 a second times the speed (0.05 to 20). At the end, it starts over.",
    run(args) {
      const track = requireTrack();
      const speed = args.left ? speedIn(args) : getState().speed;
      args.end();
      const { position, last } = track;
      setState({ ...(position === last ? track.startOver() : track.moveTo(position)), speed, playing: true });
      return "";
    },
  },
  {
    ...common,
    name: "speed",
    usage: "speed <speed>",
    summary: "Set the speed of playback (0.05 to 20), without starting or stopping it.",
    run(args) {
      const speed = speedIn(args);
      args.end();
      setState({ speed });
      return `Speed ${speed}×.`;
    },
  },
  {
    ...common,
    name: "pause",
    usage: "pause",
    summary: "Stop playback where it is.",
    run(args) {
      args.end();
      return moveTo(requireTrack().position, true);
    },
  },
  {
    ...common,
    name: "step",
    usage: "step [+N|-N]",
    summary: "Move N frames on or back; by default one on.",
    run(args) {
      const track = requireTrack();
      const by = args.left ? wholeIn(args.next("a step"), "The step", -1_000_000, 1_000_000) : 1;
      args.end();
      const { position, first, opening, last } = track;
      const [back, on] = [position - (position < opening ? first : opening), last - position];
      if (by < -back || by > on)
        throw new Refusal(`From frame ${frameAt(track, position)}, a step can go from -${back} to +${on}.`);
      return moveTo(position + by);
    },
  },
  {
    ...common,
    name: "seek",
    usage: "seek <frame>",
    summary:
      "Jump to a frame. Frame 0 is the prompt, and each generated token adds one. In Chat, frame 0 is the first token of the turn.",
    run(args) {
      const { origin, frames } = requireTrack();
      const frame = args.index("frame", frames);
      args.end();
      return moveTo(origin + frame);
    },
  },
  {
    ...common,
    name: "rewind",
    usage: "rewind",
    summary: "Go back to frame 0, or in a run, which has only that frame, to its first token.",
    run(args) {
      args.end();
      return moveTo(requireTrack().opening);
    },
  },
  {
    ...common,
    name: "token",
    usage: "token <position>",
    summary: "Focus on one token, also inside the prompt.",
    run(args) {
      const position = positionIn(args.next("the token's number"), requireTrack());
      args.end();
      return moveTo(position);
    },
  },
];
