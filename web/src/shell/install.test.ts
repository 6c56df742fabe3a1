/** The shell, with a toy workspace and none of the real ones. */

import { expect, test } from "vitest";
import * as z from "zod/mini";

import { dispatch } from "./commands";
import { shownIn } from "./commands/registry";
import { install } from "./install";
import { keepFetching } from "./state/fetching";
import { field, group, index } from "./state/fields";
import { fromLink, toLink, withLink } from "./state/link";
import { parseWork, workOf } from "./state/saved";
import { getState, setState } from "./state/store";

const blank = { title: "", question: "", Stage: () => null, saved: z.object({}), transient: {}, commands: [] };
const count = {
  name: "count",
  group: "Toy",
  usage: "count <n>",
  summary: "",
  run: (args) => (setState({ toy: { n: Number(args.next("n")) } }), ""),
};

install(
  { ...blank, name: "first" },
  {
    ...blank,
    name: "toy",
    saved: z.object({ toy: group({ n: field(index, 1) }) }),
    transient: { doubled: null },
    commands: shownIn("toy", [count]),
    exporters: [{ name: "number", run: () => String(getState().toy.n) }],
    queries: ({ toy: { n } }) => ({
      toy: {
        key: ["double", n],
        fetch: () => new Promise((done) => setTimeout(done, 0, 2 * n)),
        show: ({ value }) => setState({ doubled: value }),
      },
    }),
    link: { write: ({ toy }) => [["n", toy.n]], follow: (_, fields) => ({ toy: { n: Number(fields.get("n")) } }) },
  },
);
keepFetching();

test("one declaration gives a workspace its state, commands, queries, exports and link", async () => {
  expect(getState()).toMatchObject({ workspace: "first", toy: { n: 1 }, doubled: null });
  setState({ connection: "replay" });
  await dispatch("count 21", "script");
  expect(getState()).toMatchObject({ workspace: "toy", doubled: 42 });
  expect(await dispatch("export number", "script")).toEqual({ ok: true, text: "21" });
  expect(withLink({ ...getState(), ...parseWork({}) }, fromLink(toLink(getState())))).toMatchObject({
    workspace: "toy",
    toy: { n: 21 },
  });
});

test("its one schema says what is saved, what a missing field is, and what is refused", () => {
  const saved = JSON.parse(JSON.stringify(workOf({ ...getState(), toy: { n: 5 }, doubled: 10 })));
  expect([parseWork(saved).toy, "doubled" in saved]).toEqual([{ n: 5 }, false]);
  expect(parseWork({ ...saved, toy: {}, workspace: "gone" })).toMatchObject({ toy: { n: 1 }, workspace: "first" });
  expect(parseWork({ ...saved, toy: { n: -1 } })).toBeNull();
});
