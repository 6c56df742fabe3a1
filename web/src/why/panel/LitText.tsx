/** What the model read, lit by each token's share, and followed by the answer. */

import { type MouseEvent, type ReactNode, useState } from "react";

import type { ImageInfo, WhyQuestion, WhyReport } from "../../api/messages.generated";
import { plural, printable, visible } from "../../charts/text";
import { joined } from "../../features/units";
import { click } from "../../shell/widgets/controls";
import { useSelect } from "../../shell/widgets/useFields";
import { inkOf, largest, signColour } from "../colours";
import { selectLine } from "../lines";
import { hoverNode } from "../state/hover";
import { type Stretch, stretchesOf } from "../text";

const MOST_WHOLE = 4000;

export const shareText = (share: number): string =>
  `${share < 0 ? "−" : "+"}${Math.abs(100 * share).toFixed(Math.abs(share) < 0.1 ? 1 : 0)}%`;

const running = (token: string): string => printable(joined(token)).replaceAll("\n", "↵").replaceAll("\t", "⇥");

function Legend({ most, of }: { most: number; of: string }): ReactNode {
  const stops = [-1, -2 / 3, -1 / 3, 0, 1 / 3, 2 / 3, 1].map((value) => inkOf(value, 1).backgroundColor);
  return (
    <div className="why-legend faint" title="A token's score, over the sum of the sizes of all tokens' scores">
      <span>{shareText(-most)} against</span>
      <i style={{ background: `linear-gradient(to right, ${stops.join(",")})` }} />
      <span>for {shareText(most)}</span>
      <span className="grow clip">each {of}'s share</span>
    </div>
  );
}

/** An answer's own first tokens follow the position, and the token that an encoder is asked about is at it. */
function markOf({ output, position }: WhyQuestion, at: number): string {
  if (output === "next_token") return at > position ? " answer" : "";
  return at === position && (output === "token" || output === "token_class") ? " asked" : "";
}

function Word({ report, at, most }: { report: WhyReport; at: number; most: number }): ReactNode {
  const [name, token, share] = [`token@${at}`, report.tokens[at] ?? "", report.token_shares[at] ?? 0];
  const marked = useSelect(({ why, whyHover }) => why.node === name || whyHover === name);
  const text = running(token);
  const word = text.trim() ? text.trimStart() : text;
  return (
    <>
      {text.slice(0, text.length - word.length)}
      <span
        className={`why-word${marked ? " marked" : ""}${markOf(report.question, at)}`}
        style={inkOf(share, most)}
        title={`token ${at} ${visible(token)}: ${shareText(share)}`}
        data-share={share}
        onClick={() => click(selectLine(name))}
        onPointerEnter={() => hoverNode(name)}
        onPointerLeave={() => hoverNode(null)}
      >
        {word}
      </span>
    </>
  );
}

/** Each region is tinted by its share. A tiled image comes in pieces and whole, and both are painted. */
function Regions({ image, report }: { image: ImageInfo; report: WhyReport }): ReactNode {
  const shares = image.positions.map((at) => report.token_shares[at] ?? 0);
  const most = largest(shares);
  const nameAt = ({ target }: MouseEvent) => (target as Element).getAttribute("data-region");
  return (
    <>
      <svg
        className="why-image"
        role="img"
        aria-label="The image's regions, by their shares"
        viewBox={`0 0 ${image.width} ${image.height}`}
        onClick={(event) => nameAt(event) && click(selectLine(nameAt(event) ?? ""))}
      >
        <image
          href={`data:image/jpeg;base64,${image.preview}`}
          width={image.width}
          height={image.height}
          preserveAspectRatio="none"
        />
        {image.positions.map((at, index) => {
          const [[left = 0, top = 0, right = 0, bottom = 0], share] = [image.boxes[index] ?? [], shares[index] ?? 0];
          const box = { x: left, y: top, width: right - left, height: bottom - top };
          return (
            <rect
              key={at}
              {...box}
              data-region={`token@${at}`}
              fill={signColour(share)}
              fillOpacity={(0.85 * Math.abs(share)) / most}
            >
              <title>{`token ${at}: ${shareText(share)}`}</title>
            </rect>
          );
        })}
      </svg>
      <div className="why-legend faint">
        <b style={{ background: signColour(1) }} /> for <b style={{ background: signColour(-1) }} /> against
        <span className="grow clip">fullest at a share of {shareText(most).slice(1)}</span>
      </div>
    </>
  );
}

interface Props {
  report: WhyReport;
  image: ImageInfo | null;
  wordless: boolean;
}

export function LitText({ report, image, wordless }: Props): ReactNode {
  const [whole, setWhole] = useState(false);
  const regions = image && <Regions image={image} report={report} />;
  if (wordless) return regions;
  const { question, tokens } = report;
  const stretches = stretchesOf(report, image?.positions ?? [], whole);
  const most = largest(stretches.filter(({ kind }) => kind === "token").map(({ share }) => share));
  const folded = ({ start, stop, kind, share }: Stretch) => (
    <button
      key={start}
      type="button"
      className="why-fold"
      title={`${plural(stop - start, "token")}: ${shareText(share)} together`}
      disabled={kind === "image" || tokens.length > MOST_WHOLE}
      onClick={() => setWhole(true)}
    >
      {kind === "image" ? `image ${shareText(share)}` : "⋯"}
    </button>
  );
  const read = tokens.slice(question.position + 1).join("");
  const rest = question.target.startsWith(read) ? question.target.slice(read.length) : "…";
  return (
    <>
      {regions}
      <p className="why-text" dir="auto" aria-label="The text, lit by its words' shares">
        {stretches.map((each) =>
          each.kind === "token" ? <Word key={each.start} report={report} at={each.start} most={most} /> : folded(each),
        )}
        {!question.part && question.output !== "next_token" && question.output !== "embedding" && (
          <>
            {" → "}
            <b className="why-answer">{running(question.target.trim())}</b>
          </>
        )}
        {!question.part && question.output === "next_token" && (
          <>
            {rest.startsWith(" ") && " "}
            <b className="why-answer">{running(rest.replace(/^ (?=.)/, ""))}</b>
          </>
        )}
      </p>
      <Legend most={most} of="token" />
    </>
  );
}
