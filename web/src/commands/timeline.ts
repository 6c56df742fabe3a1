/** Commands that move the playhead. */

import { visible } from "../picture/text";
import { Refusal } from "../source/source";
import { frameOf } from "../state/select";
import { getState, setState } from "../state/store";
import { numberIn, requireLoaded, wholeIn } from "./arguments";
import type { Command } from "./registry";

const common = { group: "Timeline", unlogged: true };

function moveTo(position: number): string {
  const { info } = requireLoaded();
  setState({ position, playing: false });
  return `Frame ${frameOf(info, position)} of ${info.n_frames - 1}: token ${position} (${visible(info.tokens[position])})`;
}

/** A generation plays from frame 0. A run has just that frame, so it plays through its prompt. */
export function firstPosition(): number {
  const { info } = requireLoaded();
  return info.n_frames > 1 ? info.prompt_length - 1 : 0;
}

export const timelineCommands: Command[] = [
  {
    ...common,
    name: "play",
    usage: "play [speed]",
    summary: "Play token by token, at 5 a second times the speed (0.05 to 20). At the end, it starts over.",
    run(args) {
      const { info } = requireLoaded();
      const speed = args.left
        ? numberIn(args.next("a speed").replace(/[x×]$/, ""), "The speed", 0.05, 20)
        : getState().speed;
      args.end();
      const { position } = getState();
      setState({ speed, playing: true, position: position === info.n_positions - 1 ? firstPosition() : position });
      return "";
    },
  },
  {
    ...common,
    name: "pause",
    usage: "pause",
    summary: "Stop playback where it is.",
    run(args) {
      args.end();
      return moveTo(getState().position);
    },
  },
  {
    ...common,
    name: "step",
    usage: "step [+N|-N]",
    summary: "Move N frames on or back; by default one on.",
    run(args) {
      const { info } = requireLoaded();
      const by = args.left ? wholeIn(args.next("a step"), "The step", -1_000_000, 1_000_000) : 1;
      args.end();
      const { position } = getState();
      const [back, on] = [
        position - (position < firstPosition() ? 0 : firstPosition()),
        info.n_positions - 1 - position,
      ];
      if (by < -back || by > on)
        throw new Refusal(`From frame ${frameOf(info, position)}, a step can go from -${back} to +${on}.`);
      return moveTo(position + by);
    },
  },
  {
    ...common,
    name: "seek",
    usage: "seek <frame>",
    summary: "Jump to a frame. Frame 0 is the prompt, and each generated token adds one.",
    run(args) {
      const { info } = requireLoaded();
      const frame = args.index("frame", info.n_frames);
      args.end();
      return moveTo(info.prompt_length - 1 + frame);
    },
  },
  {
    ...common,
    name: "rewind",
    usage: "rewind",
    summary: "Go back to frame 0.",
    run(args) {
      args.end();
      return moveTo(requireLoaded().info.prompt_length - 1);
    },
  },
  {
    ...common,
    name: "token",
    usage: "token <position>",
    summary: "Focus on one token, also inside the prompt.",
    run(args) {
      const position = args.index("token", requireLoaded().info.n_positions);
      args.end();
      return moveTo(position);
    },
  },
];
