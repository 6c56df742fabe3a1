import type { ReactNode } from "react";

import { askToConnect } from "./ask";
import { Action } from "./controls";

/** What a replay shows in place of a workspace that runs the model. `because` says what for. */
export const NeedsModel = ({ name, because }: { name: string; because: string }): ReactNode => (
  <div className="stage">
    <div className="placeholder" role="status">
      <h2>{name} needs a model</h2>
      <p>
        A replay holds one recording, and {because}. Start <code>rikugan serve</code>, and connect to it.
      </p>
      <button type="button" onClick={askToConnect}>
        Connect to a server…
      </button>
      <Action line="workspace explore">Back to the recording</Action>
    </div>
  </div>
);
