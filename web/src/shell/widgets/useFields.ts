import { useStore } from "zustand";
import { useShallow } from "zustand/react/shallow";

import { type State, store } from "../state/store";

/** Some fields of the state. The component renders again only when one of them changes. */
export function useFields<K extends keyof State>(...names: K[]): Pick<State, K> {
  return useStore(
    store,
    useShallow((state) => Object.fromEntries(names.map((name) => [name, state[name]])) as Pick<State, K>),
  );
}

export function useSelect<T>(select: (state: State) => T): T {
  return useStore(store, useShallow(select));
}
