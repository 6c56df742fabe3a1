import { answerOf, nameOf, type Shown } from "./state/select";
import type { IndexEntry } from "../api/messages.generated";
import type { Slot, Values } from "./state/types";
import { useSelect } from "../shell/widgets/useFields";

export const useAnswer = <S extends Slot>(slot: S): Shown<Values[S]> => useSelect((state) => answerOf(state, slot));

/** The option that ties a command to this index. */
export const useIndexFlag = (entry: IndexEntry): string => useSelect((state) => `--index ${nameOf(state, entry)}`);
