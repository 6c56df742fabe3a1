/** A scene may be impossible, or fail, and the rest of the page must go on working. */

import { Component, type ReactNode } from "react";

export function hasWebGl(): boolean {
  const context = document.createElement("canvas").getContext("webgl2");
  context?.getExtension("WEBGL_lose_context")?.loseContext();
  return context !== null;
}

interface GuardProps {
  children: ReactNode;
  instead(error: Error): ReactNode;
}

export class Guard extends Component<GuardProps, { error: Error | null }> {
  override state: { error: Error | null } = { error: null };
  static getDerivedStateFromError = (error: Error) => ({ error });
  override render = () => (this.state.error ? this.props.instead(this.state.error) : this.props.children);
}
