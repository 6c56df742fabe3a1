import { type RefCallback, useCallback, useState } from "react";

/** An element's size in whole pixels, which is zero until it has been laid out. */
export function useSize(): [ref: RefCallback<HTMLElement>, width: number, height: number] {
  const [[width, height], setSize] = useState([0, 0]);
  const ref = useCallback((element: HTMLElement | null) => {
    if (!element) return;
    const measure = () => setSize([element.clientWidth, element.clientHeight]);
    const observer = new ResizeObserver(measure);
    observer.observe(element);
    measure();
    return () => observer.disconnect();
  }, []);
  return [ref, width, height];
}
