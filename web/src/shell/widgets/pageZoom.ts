/** How much style.css has enlarged the text for a big screen. What is drawn on a canvas follows it. */
export const pageZoom = (): number => parseFloat(getComputedStyle(document.documentElement).fontSize) / 13;
