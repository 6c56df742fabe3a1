/** WebMCP as the page uses it, and a stand-in in memory for browsers without it. */

import { Refusal } from "../api/source";

export interface ToolListing {
  name: string;
  title: string;
  description: string;
  inputSchema: object;
  annotations: { readOnlyHint: boolean; untrustedContentHint: boolean; consequentialHint: boolean };
}

export interface CallOptions {
  signal?: AbortSignal;
}

export interface OfferedTool extends ToolListing {
  execute(input: unknown, options?: CallOptions): Promise<object>;
}

export interface ModelContext {
  /** Aborting the signal unregisters the tool. */
  registerTool(tool: OfferedTool, options: { signal: AbortSignal }): Promise<void> | undefined;
}

/** Before Chrome 152 it hung on `navigator`. */
export function browserContext(): ModelContext | null {
  const holders = [document, navigator] as { modelContext?: ModelContext }[];
  return holders.find((holder) => typeof holder.modelContext?.registerTool === "function")?.modelContext ?? null;
}

export interface StandIn extends ModelContext {
  getTools(): Promise<ToolListing[]>;
  /** Resolves to the result as JSON text, as the browser's does. */
  executeTool(tool: string | { name: string }, input?: unknown, options?: CallOptions): Promise<string>;
}

export function standIn(): StandIn {
  const tools = new Map<string, OfferedTool>();
  return {
    async registerTool(tool, { signal }) {
      if (tools.has(tool.name)) throw new Refusal(`The tool ${tool.name} is registered already.`);
      if (signal.aborted) return;
      tools.set(tool.name, tool);
      signal.addEventListener("abort", () => tools.delete(tool.name));
    },
    getTools: async () =>
      [...tools.values()].map(({ name, title, description, inputSchema, annotations }) =>
        structuredClone({ name, title, description, inputSchema, annotations }),
      ),
    async executeTool(tool, input = {}, options) {
      const name = typeof tool === "string" ? tool : tool.name;
      const found = tools.get(name);
      if (!found) throw new Refusal(`There is no tool ${name} now. There are: ${[...tools.keys()].join(", ")}.`);
      return JSON.stringify(await found.execute(input, options));
    },
  };
}
