/** A word written out in rows that fill a silhouette: its emoji where this machine can draw one, or else its initial. */

import { SERIF, widthOf } from "./lettering";

const ROWS = 19;
/** Each picture, with the words that it stands for. */
const PICTURES = `🐕 dog puppy; 🐈 cat kitten; 🐄 cow cattle; 🐎 horse; 🐖 pig; 🐑 sheep; 🐘 elephant; 🦒 giraffe; 🦁 lion; 🐅 tiger;
  🐒 monkey; 🐇 rabbit; 🐁 mouse; 🐦 bird; 🦆 duck; 🐧 penguin; 🐟 fish; 🐋 whale; 🦈 shark; 🐍 snake; 🐢 turtle; 🐸 frog;
  🕷 spider; 🐝 bee honey; 🦋 butterfly; 🐜 ant insect; 🐾 animal pet; 🌳 tree forest; 🌷 flower; 🌹 rose; 🍂 leaf autumn;
  🍎 apple fruit; 🍌 banana; 🍋 lemon; 🍕 pizza; 🍞 bread; 🧀 cheese; 🎂 cake birthday; ☕ coffee tea; 🍷 wine; 🥛 milk;
  ☀ sun summer; 🌙 moon night; ★ star; 🪐 planet saturn jupiter; 🌍 earth world; ☁ cloud sky weather; ☂ rain umbrella;
  ❄ snow ice winter cold; ⚡ lightning electricity energy; 🔥 fire hot; 💧 water; 🌊 ocean sea wave; ⛰ mountain;
  🗼 tower paris; 🏰 castle; 🏠 house home; 🏙 city; 🚗 car; 🚂 train; ✈ plane flight travel; ⛵ boat ship; 🚀 rocket space;
  🚲 bicycle bike; ♥ heart love; ♫ music song; 🎸 guitar; 📖 book story; ✎ pencil write; ✉ letter mail; ☎ phone; 💻 computer;
  🤖 robot; 🧠 brain mind; 👁 eye; ✋ hand; 👑 king queen crown; ⚽ football soccer ball; 🔑 key; 💡 idea light; ⌛ time;
  💰 money; ⚖ law justice; ⚔ war; ☠ death poison; ⚠ danger warning; ☺ happy smile; ☹ sad; ✔ yes correct true; ✘ wrong false`;

const EMOJI = new Map(
  PICTURES.split(";").flatMap((entry) => {
    const [picture = "", ...words] = entry.trim().split(" ");
    return words.map((word) => [word, picture] as const);
  }),
);

/** The alpha of a glyph, scaled to fill a square. */
function silhouette(glyph: string, side: number): Uint8ClampedArray {
  const context = new OffscreenCanvas(side, side).getContext("2d", { willReadFrequently: true });
  if (!context) return new Uint8ClampedArray();
  const bounds = (size: number) => {
    context.font = `900 ${size}px ${SERIF}`;
    const box = context.measureText(glyph);
    const [left, top] = [box.actualBoundingBoxLeft, box.actualBoundingBoxAscent];
    return { left, top, width: left + box.actualBoundingBoxRight, height: top + box.actualBoundingBoxDescent };
  };
  const trial = bounds(100);
  const { left, top, width, height } = bounds((88 * side) / Math.max(1, trial.width, trial.height));
  const [x, y] = [(side - width) / 2 + left, (side - height) / 2 + top];
  // Thin strokes would hold no letters.
  Object.assign(context, { lineWidth: side / 14, lineJoin: "round" });
  context.fillText(glyph, x, y);
  context.strokeText(glyph, x, y);
  return context.getImageData(0, 0, side, side).data.filter((_, index) => index % 4 === 3);
}

/** A glyph that no font has is drawn like any other that none has. */
function canDraw(glyph: string): boolean {
  const [found, missing] = [silhouette(glyph, 24), silhouette("\u{10fffd}", 24)];
  return found.some(Boolean) && found.some((alpha, index) => alpha !== missing[index]);
}

function shapeOf(word: string): string {
  const name = word.toLowerCase();
  const emoji = EMOJI.get(name) ?? EMOJI.get(name.replace(/s$/, ""));
  return emoji && canDraw(emoji) ? emoji : ([...word][0] ?? "").toUpperCase();
}

export function paintCalligram(canvas: HTMLCanvasElement, word: string, ink: string, cssSide: number): void {
  const side = (canvas.width = canvas.height = Math.round(cssSide * devicePixelRatio));
  const [context, letters] = [canvas.getContext("2d"), [...`${word} `]];
  if (!context) return;
  const mask = silhouette(shapeOf(word), side);
  const ground = context.createImageData(side, side);
  mask.forEach((alpha, index) => (ground.data[index * 4 + 3] = alpha / 9));
  context.putImageData(ground, 0, 0);
  Object.assign(context, { fillStyle: ink, globalCompositeOperation: "source-in" });
  context.fillRect(0, 0, side, side);

  const size = side / ROWS;
  Object.assign(context, { globalCompositeOperation: "source-over", textBaseline: "middle" });
  context.font = `italic ${size}px ${SERIF}`;
  for (let row = 0; row < ROWS; row++) {
    const y = Math.floor((row + 0.5) * size);
    // Each stretch of the silhouette begins the word afresh, so that it can be read.
    for (let x = 0, next = 0; x < side;) {
      const letter = letters[next % letters.length] ?? "";
      const advance = Math.max(1, widthOf(letter) * size);
      const inside = [x, x + advance / 2].every((at) => at < side && (mask[y * side + Math.floor(at)] ?? 0) > 127);
      if (inside) context.fillText(letter, x, y);
      [x, next] = inside ? [x + advance, next + 1] : [x + 1, 0];
    }
  }
}
