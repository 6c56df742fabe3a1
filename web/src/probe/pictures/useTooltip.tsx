import { type MouseEvent, type ReactNode, useState } from "react";

/** Lines of text beside the pointer. Hovering is no command, and stays out of the log. */
export function useTooltip(): [tooltip: ReactNode, point: (event: MouseEvent, lines: string[] | null) => void] {
  const [at, setAt] = useState<{ x: number; y: number; lines: string[] } | null>(null);
  const place = at && {
    ...(at.x > innerWidth / 2 ? { right: innerWidth - at.x + 14 } : { left: at.x + 14 }),
    ...(at.y > innerHeight / 2 ? { bottom: innerHeight - at.y + 14 } : { top: at.y + 14 }),
  };
  const tooltip = place && (
    <div className="tooltip" style={place}>
      {at.lines.join("\n")}
    </div>
  );
  return [tooltip, ({ clientX: x, clientY: y }, lines) => setAt(lines && { x, y, lines })];
}
