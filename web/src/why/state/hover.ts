import { getState, setState } from "../../shell/state/store";

/** Point at a part by its name, in the scene, the graph and the panel at once. */
export function hoverNode(name: string | null): void {
  if (getState().whyHover !== name) setState({ whyHover: name });
}
